# Pulls what is cached, builds what has changed, and verifies an export of each target.
name: engines

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    env:
      DVC_NO_ANALYTICS: "1"
      HF_TOKEN: ${{ secrets.HF_TOKEN }} # only for a gated or private model; add your DVC remote's secrets here too
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        env:
          # Enginesmith is not on PyPI. Set this variable of the repository to what pip should install, with any
          # extras: `enginesmith[llama-cpp,s3] @ git+https://HOST/enginesmith@TAG`, or the address of a wheel.
          ENGINESMITH: ${{ vars.ENGINESMITH }}
        run: pip install "${ENGINESMITH:?Set the variable ENGINESMITH of this repository}" --requirement requirements.txt
      - name: Pull
        run: |
          if dvc remote default > /dev/null 2>&1; then
            dvc pull --run-cache --allow-missing
          fi
      - name: Build
        run: dvc repro
      - name: Verify
        run: |
          for target in $(enginesmith target list --names); do
            enginesmith export --target "$target" "$RUNNER_TEMP/exports/$target"
            enginesmith verify --engine_dir "$RUNNER_TEMP/exports/$target" --junit "$RUNNER_TEMP/$target.xml"
          done
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: reports
          path: |
            artifacts/report
            artifacts/targets/index.html
            artifacts/targets/*/report
