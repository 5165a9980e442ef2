"""Plan, train and predict with nnU-Net v2. Runs in nnU-Net's environment, without fedrad.

Usage: nnunet_job.py DIRECTORY DATASET_ID PLANNER TRAINER

`nnUNet_raw`, `nnUNet_preprocessed` and `nnUNet_results` must be set. These are the calls behind
`nnUNetv2_plan_and_preprocess`, `nnUNetv2_train ID 3d_fullres all` and `nnUNetv2_predict`, with
their defaults, which include torch.compile and mirroring at test time. The prediction of the
training cases that follows training is skipped, because the benchmark does not need it.
"""

import json
import os
import sys
import time
from pathlib import Path

CONFIGURATION, FOLD = "3d_fullres", "all"


def run_job(directory: Path, dataset_id: int, planner_name: str, trainer_name: str) -> None:
    """Write `predictions/` for the cases of `test_images/`, and `timings.json` in seconds."""
    # Imported here, because each of nnU-Net's spawned workers imports this module again.
    import torch
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.run.run_training import get_trainer_from_args

    start_time = time.perf_counter()
    process_count = min(8, os.cpu_count() or 1)
    planning.extract_fingerprints([dataset_id], num_processes=process_count, verbose=False)
    plans_name = planning.plan_experiments([dataset_id], planner_name)
    planning.preprocess([dataset_id], plans_name, [CONFIGURATION], [process_count])
    training_start_time = time.perf_counter()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = True
    trainer = get_trainer_from_args(
        str(dataset_id), CONFIGURATION, FOLD, trainer_name, plans_name, device=device
    )
    trainer.run_training()
    prediction_start_time = time.perf_counter()

    predictor = nnUNetPredictor(device=device, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(trainer.output_folder_base, (FOLD,))
    (directory / "predictions").mkdir()
    # On scans this small, starting worker processes takes longer than the work that they save.
    predictor.predict_from_files_sequential(
        str(directory / "test_images"), str(directory / "predictions")
    )
    epoch_start, epoch_end = (
        trainer.logger.get_value(f"epoch_{boundary}_timestamps", step=-1)
        for boundary in ("start", "end")
    )
    timings = {
        "preprocessing": training_start_time - start_time,
        "training": prediction_start_time - training_start_time,
        "prediction": time.perf_counter() - prediction_start_time,
        "last_epoch": epoch_end - epoch_start,
    }
    (directory / "timings.json").write_text(json.dumps(timings))


if __name__ == "__main__":
    run_job(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4])
