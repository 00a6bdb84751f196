"""Times transformers' first token for first_question.py, in an environment that has torch.

It takes the model and a dtype as arguments. Each line of input is a question and an image file's base64, as JSON, and
each line of output is the seconds from there to the first token, the prompt's length and the token.
"""

import base64
import io
import json
import os
import sys
import time

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

name, dtype = sys.argv[1], getattr(torch, sys.argv[2])
torch.set_num_threads(len(os.sched_getaffinity(0)))
processor = AutoProcessor.from_pretrained(name)
model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)

for line in sys.stdin:
    started = time.perf_counter()
    question, file = json.loads(line)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(io.BytesIO(base64.b64decode(file)))], return_tensors="pt")
    with torch.inference_mode():
        *prompt, token = model.generate(**inputs.to(dtype), max_new_tokens=1, do_sample=False)[0].tolist()
    print(json.dumps([time.perf_counter() - started, len(prompt), token]), flush=True)
