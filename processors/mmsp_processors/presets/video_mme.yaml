# The prompts, the files' places and the breakdown are those of lmms-eval's tasks videomme and videomme_w_subtitle
# (EvolvingLMMs-Lab/lmms-eval at 75571cfe), with their default settings. The published files were not at hand.
title: Video-MME
recognised_by: [videoID, question, options, duration, domain, task_type]
templates:
  prompt: |-
    <video>Select the best answer to the following multiple-choice question based on the video and the subtitles. Respond with only the letter (A, B, C, or D) of the correct option.
    {{ question }}
    {{ options | join('\n') }}
    {% if subtitle_mode == 'none' %}
    Answer with the option's letter from the given choices directly.
    {%- else %}The best answer is:{% endif %}
  response: "{{ answer | default(none) }}"
  videos: "{{ videoID }}.mp4"
  subtitles: "{{ videoID }}.srt"
# The archives unpack to data/ and subtitle/, beside the folder of the Parquet file.
media_folders: [data, subtitle, ../data, ../subtitle]
video_extensions: [.mp4, .MP4, .mkv]
# Not all videos have subtitles.
missing_subtitles: No subtitles available
ignored_columns: [video_id, url, question_id, sub_category]
eval_metrics: [choice_accuracy]
score_by: [duration, domain, task_type]
