# `make demo` makes this model and data, then trains on two ranks.
model_name_or_path: demo/model
stage: sft
finetuning_type: full
freeze_vision_tower: false
freeze_multi_modal_projector: false

dataset: colours
dataset_dir: demo/data
video_fps: 2

sequence_parallel_size: 2
global_batch_size: 15
learning_rate: 1e-3
adam_beta2: 0.95
lr_scheduler_type: cosine
warmup_ratio: 0.1
max_steps: 400

eval_dataset: colours_held_out
eval_on_start: true
eval_steps: 200
predict_with_generate: true  # eval_exact_match is the share of held-out clips whose colour it names.
max_new_tokens: 4

output_dir: demo/trained
overwrite_output_dir: true
logging_steps: 10
