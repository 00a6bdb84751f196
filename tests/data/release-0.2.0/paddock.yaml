version: 1
block-size: 16
max_model_len: 320
Device: CPU
device_ids: [0]
spares: false
kvcache_storage_backend: file
served_model_name: m
