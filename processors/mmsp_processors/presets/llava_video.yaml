# These rows are ShareGPT dialogues whose <image> stands for the video, which mmsp reads without any template. So this
# preset changes no token. LLaVA's optional sentence on the video's length is not added.
# The paths start from the subset's folder, in which its archives are unpacked. The published files were not at hand.
title: LLaVA-Video-178K
recognised_by: [id, conversations, data_source, video]
score_by: [data_source]
