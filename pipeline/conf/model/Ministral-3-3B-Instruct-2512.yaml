source: mistralai/Ministral-3-3B-Instruct-2512
