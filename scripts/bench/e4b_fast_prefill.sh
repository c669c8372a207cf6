#!/usr/bin/env bash
# The published Gemma 4 E4B experiment: speed, per-prompt parity and MMLU, with fast prefill on
# and off. SGLang reports 0.810 on MMLU for E4B, and 0.720 for E2B.
#
#   scripts/bench/e4b_fast_prefill.sh google/gemma-4-E4B-it results/e4b [options of `eval mmlu`]
#
# Run again, it resumes MMLU. docs/evaluation.md says on which weights it has been run.
set -euo pipefail
(($# >= 2)) || { echo "usage: $0 CHECKPOINT FOLDER [options of 'eval mmlu']" >&2; exit 2; }
model=$1 folder=$2
shift 2
mkdir -p "$folder"

python -m gemma4_yoco bench --model "$model" | tee "$folder/bench.txt"
python -m gemma4_yoco parity --model "$model" | tee "$folder/parity.txt"
python -m gemma4_yoco eval mmlu --model "$model" --compare --output "$folder/mmlu.jsonl" "$@" |
  tee "$folder/mmlu.txt"
