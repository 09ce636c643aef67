# The prompt, its place before the video, and the rewards are those of the authors' trainer and its script train_rl.sh
# (xiaomi-research/time-r1 at 7f2b594). The rows of its train_2k5.json were checked. The videos were not at hand.
# That trainer shows the model each whole file, so video_start and video_end do not cut it here either.
title: Time-R1
recognised_by: [video, sentence, timestamp, duration, qid]
templates:
  prompt: |-
    To accurately pinpoint the event "{{ (sentence | trim | lower).removesuffix('.') }}" in the video, determine the precise time period of the event.

    Output your thought process within the <think> </think> tags, including analysis with either specific time ranges (xx.xx to xx.xx) in <timestep> </timestep> tags.

    Then, provide the start and end times (in seconds, precise to two decimal places) in the format "start time to end time" within the <answer> </answer> tags. For example: "12.54 to 17.83".<video>
  response: "<answer>{{ '%.2f' | format(timestamp[0] | float) }} to {{ '%.2f' | format(timestamp[1] | float) }}</answer>"
  videos: "{{ video }}"
  video_start: "{{ none }}"
  video_end: "{{ none }}"
# The paths start from the root of the authors' repository, and the file lies in dataset/timer1/annotations.
media_folders: [../../..]
ignored_columns: [qid, duration, difficulty, pred, video_start, video_end]
eval_metrics: [miou, r@0.3, r@0.5, r@0.7]
reward_funcs: [time_r1_iou_v2, format]
