# Each sentence becomes a row of temporal grounding. The dataset has no prompt of its own, so this is the one of
# lmms-eval's task timelens_activitynet (EvolvingLMMs-Lab/lmms-eval at 75571cfe), and the label has the form that it
# asks for. The layout was checked against another project's description. The published files were not at hand.
title: ActivityNet Captions
layout: activitynet_captions
recognised_by: [video_id, start, end, sentence, duration]
templates:
  prompt: >-
    <video>Please find the visual event described by the sentence '{{ sentence | trim }}', determining its starting and
    ending times. The format should be: 'The event happens in <start time> - <end time> seconds'.
  response: >-
    {% if end | float < start | float %}{{ raise_exception('it ends at ' ~ end ~ ' s, before its start at ' ~ start ~ ' s') }}{% endif -%}
    The event happens in {{ start | float | round(2) }} - {{ end | float | round(2) }} seconds.
  videos: "{{ video_id }}.mp4"
# ActivityNet's archives unpack to the numbered folders.
media_folders: [videos, ../videos, v1-2/train, v1-2/val, v1-2/test, v1-3/train_val, v1-3/test]
video_extensions: [.mp4, .mkv, .webm]
ignored_columns: [duration]
eval_metrics: [miou, r@0.3, r@0.5, r@0.7]
