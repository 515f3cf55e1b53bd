source: ibm-granite/granite-3.3-2b-instruct
