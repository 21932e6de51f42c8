# Compares PyTorch's main branch with the newest release that Ferrule has a snapshot of, and fails
# if a change breaks an operator that Ferrule compiles. That branch is not built.
# docs/operator-changes.md shows how to adapt it to another backend.
name: Operator changes

on:
  schedule:
    - cron: "23 5 * * 1-5"
  workflow_dispatch:
    inputs:
      ref:
        description: A branch, tag or commit of pytorch/pytorch, or refs/pull/NUMBER/head
        default: main

permissions:
  contents: read

jobs:
  compare:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    env:
      PYTHONPATH: python
    steps:
      - name: Install Git and Make
        run: apt-get update -qq && apt-get install -y -qq ca-certificates git make

      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Fetch PyTorch's operator declarations
        uses: actions/checkout@v4
        with:
          repository: pytorch/pytorch
          ref: ${{ inputs.ref || 'main' }}
          path: build-pytorch
          sparse-checkout: /aten/src/ATen/native/native_functions.yaml
          sparse-checkout-cone-mode: false
          persist-credentials: false

      - name: Build Ferrule
        run: make build

      - name: Compare
        run: |
          python=.venv/bin/python
          newest=$($python -c 'from ferrule._ops import snapshots; print(snapshots.releases()[-1])')
          $python -c 'from ferrule import _native; print(*_native.operators(), sep="\n")' |
            grep '^aten\.' > operators.txt
          $python -m ferrule ops diff "$newest" build-pytorch --json -o all-changes.json ||
            [ $? -eq 1 ]
          # Ferrule reads graphs and has no C++ kernels.
          $python -m ferrule ops diff "$newest" build-pytorch --only operators.txt \
            --fail-on graphs --format markdown >> "$GITHUB_STEP_SUMMARY"

      - name: Keep the changes to all operators
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: all-changes
          path: all-changes.json
          if-no-files-found: ignore
