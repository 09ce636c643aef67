# After `make demo`, this teaches the untrained model when a shape shows. The files have the form of Charades-STA's.
model_name_or_path: demo/model
stage: sft
finetuning_type: full
freeze_vision_tower: false
freeze_multi_modal_projector: false

dataset: demo/data/charades_sta_train.txt
video_fps: 2

sequence_parallel_size: 2
global_batch_size: 15
learning_rate: 1e-3
adam_beta2: 0.95
lr_scheduler_type: cosine
warmup_ratio: 0.1
max_steps: 500

val_size: 60
eval_steps: 100
predict_with_generate: true
max_new_tokens: 24
metric_for_best_model: miou
load_best_model_at_end: true

output_dir: demo/grounding
overwrite_output_dir: true
logging_steps: 50
