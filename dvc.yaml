# `configure` writes each stage's whole cache key to artifacts/specs/; a stage depends on that and on its inputs.
# Commands find .venv by themselves, so nothing needs activating, not even for a --temp experiment.
params:
  - params.yaml

stages:
  configure:
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage configure
    always_changed: true
    deps:
      - conf
    outs:
      - artifacts/specs: {cache: false, persist: true}

  download:
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage download
    deps:
      - artifacts/specs/download.json
    outs:
      - artifacts/model: {push: false}

  adapters:
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage adapters
    deps:
      - artifacts/specs/adapters.json
    outs:
      - artifacts/adapters

  tokenize:
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage tokenize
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
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage calibrate
    deps:
      - artifacts/specs/calibrate.json
      - artifacts/model/weights.json
      - artifacts/adapters/merged
      - artifacts/intermediate/calibration.npy
    outs:
      - artifacts/intermediate/calibrated

  quantize:
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage quantize
    deps:
      - artifacts/specs/quantize.json
      - artifacts/model
      - artifacts/adapters/merged
      - artifacts/intermediate/calibrated
    outs:
      - artifacts/checkpoint

  record:
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage record
    deps:
      - artifacts/specs/record.json
      - artifacts/model/weights.json
      - artifacts/adapters
      - artifacts/intermediate/evaluation.npy
      - artifacts/intermediate/assistant.npy
    outs:
      - artifacts/intermediate/recording

  reference:
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage reference
    deps:
      - artifacts/specs/reference.json
      - artifacts/model
      - artifacts/adapters
      - artifacts/intermediate/recording
    outs:
      - artifacts/reference

  build:
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage build
    deps:
      - artifacts/specs/build.json
      - artifacts/checkpoint
      - artifacts/adapters
    outs:
      - artifacts/engine

  golden:
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage golden
    deps:
      - artifacts/specs/golden.json
      - artifacts/engine
    outs:
      - artifacts/golden

  evaluate:
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage evaluate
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
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage task_reference
    deps:
      - artifacts/specs/task_reference.json
      - artifacts/model
      - artifacts/adapters
    outs:
      - artifacts/intermediate/tasks

  tasks:
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage tasks
    deps:
      - artifacts/specs/tasks.json
      - artifacts/engine
      - artifacts/intermediate/tasks
    outs:
      - artifacts/tasks
    metrics:
      - artifacts/metrics/tasks.json: {cache: false}

  benchmark:
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage benchmark
    deps:
      - artifacts/specs/benchmark.json
      - artifacts/engine
      - artifacts/model
    metrics:
      - artifacts/metrics/speed.json: {cache: false}

  report:
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage report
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
    cmd: env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage gate
    always_changed: true
    deps:
      - artifacts/metrics/verdict.json
      - artifacts/report
