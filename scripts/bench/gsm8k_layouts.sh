#!/usr/bin/env bash
# The published layout experiment: 300 questions of 5-shot GSM8K, layer-major and page-major.
#
#   scripts/bench/gsm8k_layouts.sh meta-llama/Llama-2-7b-chat-hf results/llama [options of `eval gsm8k`]
#
#   checkpoint                      SGLang's scores
#   meta-llama/Llama-2-7b-chat-hf   0.243 / 0.243
#   Qwen/Qwen3.5-4B                 0.863 / 0.863
#   openai/gpt-oss-20b              0.56 / 0.52
#
# Run again, it resumes. docs/evaluation.md says on which weights it has been run.
set -euo pipefail
(($# >= 2)) || { echo "usage: $0 CHECKPOINT FOLDER [options of 'eval gsm8k']" >&2; exit 2; }
model=$1 folder=$2
shift 2
mkdir -p "$folder"

python -m gemma4_yoco eval gsm8k --model "$model" --kv-layout layer-major --compare --limit 300 \
  --output "$folder/gsm8k.jsonl" "$@" | tee "$folder/gsm8k.txt"
