# @package _global_
# The goldens of ChatGLM 1, 2 and 3 in one run: `enginesmith target add --recipe chatglm`, and then `dvc repro`.
# Each runs its makers' code. Read that at one commit, and pin it with `model.revision` in the target's file.
recipe: chatglm

targets:
  chatglm-6b: {recipe: chatglm-6b}
  chatglm2-6b: {recipe: chatglm2-6b}
  chatglm3-6b: {recipe: chatglm3-6b}
