"""Hugging Face `datasets`, with a process for each core: huggingface.py INPUT OUTPUT"""

import os
import sys
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}

if __name__ == "__main__":
    from datasets import load_dataset

    paths = sorted(map(str, Path(sys.argv[1]).iterdir()))
    load_dataset("hdf5", data_files=paths, cache_dir=sys.argv[2], num_proc=min(len(paths), os.cpu_count()))
