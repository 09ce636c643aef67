# The demo's model learns to name the colour from rewards alone. docs/online.md says how to make demo/weak.
model_name_or_path: demo/weak
stage: grpo
finetuning_type: full
freeze_vision_tower: false
freeze_multi_modal_projector: false

dataset: colours
dataset_dir: demo/data
reward_funcs: exact_match
num_generations: 16
max_completion_length: 4
beta: 0.05  # Without a KL term, the model stops trying one of the four colours before it can tell that one apart.

sequence_parallel_size: 2
global_batch_size: 15
learning_rate: 5e-4
adam_beta2: 0.95
lr_scheduler_type: constant_with_warmup
warmup_steps: 9
max_steps: 150

eval_dataset: colours_held_out
eval_on_start: true
eval_steps: 50
predict_with_generate: true
max_new_tokens: 4

output_dir: demo/grpo
overwrite_output_dir: true
logging_steps: 10
