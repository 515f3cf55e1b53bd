source: lmsys/vicuna-7b-v1.3
prompt_template: vicuna
