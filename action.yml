name: fp8convert diff
description: Compare two checkpoints, and find the recipe that makes an FP8 one from its source.

inputs:
  a:
    description: A folder, a .safetensors file, or a Hub id with an optional @revision.
    required: true
  b:
    description: Likewise.
    required: true
  level:
    description: >-
      What passes. One of bytes, values, calibrated, close, or structure for a fine-tune.
      By default bytes, or calibrated if a side is.
  calibrated:
    description: If true, another tool calibrated a side's weights, and its files do not say so.
    default: "false"
  max-error:
    description: Fail if a tensor's relative error is above this share, such as 5%.
  strict:
    description: If true, fail on warnings and on what was not compared.
    default: "false"
  source:
    description: The bf16 model behind two FP8 ones.
  recipe:
    description: The recipe that must reproduce the FP8 side.
  only:
    description: A glob for the tensors to compare.
  sample:
    description: Compare only this many tensors.

runs:
  using: composite
  steps:
    # torch is left out: it takes minutes to install, and diff does not import it.
    - shell: bash
      run: |
        python3 -m venv "$RUNNER_TEMP/fp8convert"
        pip="$RUNNER_TEMP/fp8convert/bin/pip"
        "$pip" install -q --no-deps "$GITHUB_ACTION_PATH"
        "$RUNNER_TEMP/fp8convert/bin/python" -c 'from importlib.metadata import requires
        print(*(r for r in requires("fp8convert") if ";" not in r and not r.startswith("torch")), sep="\n")' |
          "$pip" install -q -r /dev/stdin
    # Inputs reach the shell as variables, so none is read as a command.
    - shell: bash
      env:
        A: ${{ inputs.a }}
        B: ${{ inputs.b }}
        LEVEL: ${{ inputs.level }}
        CALIBRATED: ${{ inputs.calibrated }}
        MAX_ERROR: ${{ inputs.max-error }}
        STRICT: ${{ inputs.strict }}
        SOURCE: ${{ inputs.source }}
        RECIPE: ${{ inputs.recipe }}
        ONLY: ${{ inputs.only }}
        SAMPLE: ${{ inputs.sample }}
      run: |
        case "$STRICT" in
          true) strict=--strict ;;
          false | "") strict= ;;
          *) echo "error: The input strict must be true or false." >&2; exit 2 ;;
        esac
        case "$CALIBRATED" in
          true) calibrated=--calibrated ;;
          false | "") calibrated= ;;
          *) echo "error: The input calibrated must be true or false." >&2; exit 2 ;;
        esac
        "$RUNNER_TEMP/fp8convert/bin/fp8convert" diff ${LEVEL:+"--level=$LEVEL"} $strict $calibrated \
          ${MAX_ERROR:+"--max-error=$MAX_ERROR"} \
          ${SOURCE:+"--source=$SOURCE"} ${RECIPE:+"--recipe=$RECIPE"} \
          ${ONLY:+"--only=$ONLY"} ${SAMPLE:+"--sample=$SAMPLE"} \
          "--markdown=$GITHUB_STEP_SUMMARY" \
          --html=fp8convert-report/diff.html --junit=fp8convert-report/diff.xml -- "$A" "$B"
