# `configure` writes each stage's whole cache key to artifacts/specs/; a stage depends on that and on its inputs.
params:
  - params.yaml

stages:
  configure:
    cmd: sh .dvc/stage configure
    always_changed: true
    deps:
      - conf
    outs:
      - artifacts/specs: {cache: false, persist: true}

  download:
    cmd: sh .dvc/stage download
    deps:
      - artifacts/specs/download.json
    outs:
      - artifacts/model: {push: false}

  adapters:
    cmd: sh .dvc/stage adapters
    deps:
      - artifacts/specs/adapters.json
    outs:
      - artifacts/adapters

  tokenize:
    cmd: sh .dvc/stage tokenize
    deps:
      - artifacts/specs/tokenize.json
      - artifacts/model
      - artifacts/adapters
    outs:
      - artifacts/intermediate/calibration.npy
      - artifacts/intermediate/evaluation.npy
      - artifacts/intermediate/assistant.npy
      - artifacts/intermediate/text-warnings.json

  calibrate:
    cmd: sh .dvc/stage calibrate
    deps:
      - artifacts/specs/calibrate.json
      - artifacts/model/weights.json
      - artifacts/adapters/merged
      - artifacts/intermediate/calibration.npy
    outs:
      - artifacts/intermediate/calibrated

  quantize:
    cmd: sh .dvc/stage quantize
    deps:
      - artifacts/specs/quantize.json
      - artifacts/model
      - artifacts/adapters/merged
      - artifacts/intermediate/calibrated
    outs:
      - artifacts/checkpoint

  record:
    cmd: sh .dvc/stage record
    deps:
      - artifacts/specs/record.json
      - artifacts/model/weights.json
      - artifacts/adapters
      - artifacts/intermediate/evaluation.npy
      - artifacts/intermediate/assistant.npy
    outs:
      - artifacts/intermediate/recording

  reference:
    cmd: sh .dvc/stage reference
    deps:
      - artifacts/specs/reference.json
      - artifacts/model
      - artifacts/adapters
      - artifacts/intermediate/recording
    outs:
      - artifacts/reference

  build:
    cmd: sh .dvc/stage build
    deps:
      - artifacts/specs/build.json
      - artifacts/checkpoint
      - artifacts/adapters
    outs:
      - artifacts/engine

  golden:
    cmd: sh .dvc/stage golden
    deps:
      - artifacts/specs/golden.json
      - artifacts/engine
    outs:
      - artifacts/golden

  evaluate:
    cmd: sh .dvc/stage evaluate
    deps:
      - artifacts/specs/evaluate.json
      - artifacts/model
      - artifacts/adapters
      - artifacts/checkpoint
      - artifacts/engine
      - artifacts/golden
      - artifacts/reference
    metrics:
      - artifacts/metrics/quality.json: {cache: false}
    plots:
      - artifacts/plots/kl.json: {cache: false, x: percentile, y: kl}
      - artifacts/plots/layers.json: {cache: false, template: bar_horizontal_sorted, x: kl, y: layer}

  task_reference:
    cmd: sh .dvc/stage task_reference
    deps:
      - artifacts/specs/task_reference.json
      - artifacts/model
      - artifacts/adapters
    outs:
      - artifacts/intermediate/tasks

  tasks:
    cmd: sh .dvc/stage tasks
    deps:
      - artifacts/specs/tasks.json
      - artifacts/engine
      - artifacts/intermediate/tasks
    outs:
      - artifacts/tasks
    metrics:
      - artifacts/metrics/tasks.json: {cache: false}

  benchmark:
    cmd: sh .dvc/stage benchmark
    deps:
      - artifacts/specs/benchmark.json
      - artifacts/engine
      - artifacts/model
    metrics:
      - artifacts/metrics/speed.json: {cache: false}

  report:
    cmd: sh .dvc/stage report
    deps:
      - artifacts/specs/report.json
      - artifacts/engine
      - artifacts/golden
      - artifacts/reference
      - artifacts/metrics/quality.json
      - artifacts/tasks
      - artifacts/metrics/speed.json
      - artifacts/plots/kl.json
      - artifacts/plots/layers.json
      - artifacts/intermediate/text-warnings.json
    outs:
      - artifacts/report
    metrics:
      - artifacts/metrics/verdict.json: {cache: false}

  gate:
    cmd: sh .dvc/stage gate
    always_changed: true
    deps:
      - artifacts/metrics/verdict.json
      - artifacts/report
