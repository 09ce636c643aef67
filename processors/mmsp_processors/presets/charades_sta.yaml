# The prompt, with its misspelt "seonds", and the videos' folder are those of lmms-eval's task charades_sta
# (EvolvingLMMs-Lab/lmms-eval at 75571cfe). The label has the form that this prompt asks for. The lines
# VIDEO START END##SENTENCE were checked against several projects' loaders. The published files were not at hand.
title: Charades-STA
layout: charades_sta
recognised_by: [video_id, start, end, sentence]
templates:
  prompt: >-
    <video>Please find the visual event described by a sentence in the video, determining its starting and ending
    times. The format should be: 'The event happens in the start time - end time'. For example, The event 'person turn
    a light on' happens in the 24.3 - 30.4 seonds. Now I will give you the textual sentence: {{ sentence }}. Please
    return its start time and end time.
  response: >-
    {% if end | float < start | float %}{{ raise_exception('it ends at ' ~ end ~ ' s, before its start at ' ~ start ~ ' s') }}{% endif -%}
    The event happens in the {{ start | float | round(2) }} - {{ end | float | round(2) }} seconds.
  videos: "{{ video_id }}.mp4"
media_folders: [Charades_v1_480, Charades_v1, videos, ../Charades_v1_480, ../Charades_v1]
video_extensions: [.mp4, .mkv, .webm]
ignored_columns: [video, caption, timestamp, duration]
eval_metrics: [miou, r@0.3, r@0.5, r@0.7]
