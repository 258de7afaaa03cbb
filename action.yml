name: ppc
description: Prove pipeline-parallel models, plans and schedules, and put the ppc command on the path

inputs:
  compile:
    description: Models to compile and prove, with one path or pattern on each line
  verify:
    description: Plans, PyTorch schedules and traces to prove, with one path or pattern on each line
  world-size:
    description: The number of ranks that you will start, which each of those must be made for
  wheel:
    description: The path of a wheel of ppc to install, in place of the one of this version

runs:
  using: composite
  steps:
    - id: find
      shell: bash
      run: python3 "$GITHUB_ACTION_PATH/tools/github_action.py" find
      env:
        INPUT_WHEEL: ${{ inputs.wheel }}
        ACTION_REPOSITORY: ${{ github.action_repository }}
        ACTION_REF: ${{ github.action_ref }}

    # A branch or a commit has no released wheel, so it is built once and kept.
    - id: kept
      if: steps.find.outputs.key
      uses: actions/cache/restore@v4
      with:
        path: ${{ steps.find.outputs.folder }}
        key: ${{ steps.find.outputs.key }}
    - if: steps.find.outputs.key && steps.kept.outputs.cache-hit != 'true'
      uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
        generate-run-shell: false
    - if: steps.find.outputs.key && steps.kept.outputs.cache-hit != 'true'
      shell: bash
      run: '"$GITHUB_ACTION_PATH/tools/dev" wheel "$FOLDER"'
      env:
        FOLDER: ${{ steps.find.outputs.folder }}
        PPC_BUILD_DIR: ${{ runner.temp }}/ppc-build
    - if: steps.find.outputs.key && steps.kept.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ steps.find.outputs.folder }}
        key: ${{ steps.find.outputs.key }}

    - shell: bash
      run: python3 "$GITHUB_ACTION_PATH/tools/github_action.py" check
      env:
        INPUT_COMPILE: ${{ inputs.compile }}
        INPUT_VERIFY: ${{ inputs.verify }}
        INPUT_WORLD_SIZE: ${{ inputs.world-size }}
