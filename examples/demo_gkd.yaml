# The demo's untrained model learns to name the colour from the one that `make demo` has trained. It reads no label.
model_name_or_path: demo/model
stage: gkd
finetuning_type: full
freeze_vision_tower: false
freeze_multi_modal_projector: false

teacher_model: demo/trained
teacher_video_max_pixels: 7056
lmbda: 1
beta: 0
max_completion_length: 4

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
eval_steps: 100
predict_with_generate: true
max_new_tokens: 4

output_dir: demo/distilled
overwrite_output_dir: true
logging_steps: 10
