# The prompt is that of the authors' trainer (NVlabs/Long-RL at 97abc84, verl/utils/dataset.py), and the columns are
# those that their step6_reformat_reasoning_data.py writes. That trainer does not read the reasoning, so the label has
# the form that the prompt asks for. The published files were not at hand, and their videos' folders were not checked.
title: LongVideo-Reason
recognised_by: [problem, problem_type, data_type, videos, answer]
templates:
  prompt: |-
    <video>You are a helpful assistant. The user asks a question, and then you solves it.

    Please first think deeply about the question based on the given video, and then provide the final answer. The reasoning process and answer are enclosed within <think> </think> and <answer> </answer> tags, respectively, i.e., <think> reasoning process here </think> <answer> the letter of your choice (A, B, C, or D) </answer>.

     Question: {{ problem }}
  response: "{% if reasoning | default('') %}<think>{{ reasoning }}</think>\n{% endif %}{{ answer }}"
  videos: "{{ videos }}"
media_folders: [videos]
ignored_columns: [problem_id, data_type]
eval_metrics: [choice_accuracy, format]
reward_funcs: [choice_accuracy, format]
score_by: [problem_type]
