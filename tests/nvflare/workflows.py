"""Jobs of several of NVFlare's own workflows, which its simulator runs: workflows.py FOLDER JOB"""

import sys
from pathlib import Path

import numpy as np
from nvflare import FedJob, FilterType
from nvflare.apis.analytix import AnalyticsDataType
from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.executor import Executor
from nvflare.apis.utils.analytix_utils import create_analytic_dxo, send_analytic_dxo
from nvflare.app_common.filters.percentile_privacy import PercentilePrivacy
from nvflare.app_common.np.np_model_persistor import NPModelPersistor
from nvflare.app_common.np.np_trainer import NPTrainer
from nvflare.app_common.shareablegenerators import FullModelShareableGenerator
from nvflare.app_common.widgets.convert_to_fed_event import ConvertToFedEvent
from nvflare.app_common.workflows.cross_site_model_eval import CrossSiteModelEval
from nvflare.app_common.workflows.cyclic import Cyclic
from nvflare.app_common.workflows.cyclic_ctl import CyclicController
from nvflare.app_common.workflows.fedavg import FedAvg

STEPS = {"north": 1.0, "south": 3.0}


class Site(Executor):
    """Adds its step to each weight. Its best model is all -step, and south sends its rows."""

    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        site = fl_ctx.get_identity_name()
        if task_name == "validate":
            return DXO(DataKind.METRICS, {"accuracy": 0.5}).to_shareable()
        if task_name == "submit_model":
            best = {"numpy_key": np.full((3, 3), -STEPS[site], np.float32)}
            return DXO(DataKind.WEIGHTS, best).to_shareable()
        logged = create_analytic_dxo("loss", 0.1, AnalyticsDataType.SCALAR, global_step=1)
        send_analytic_dxo(self, logged, fl_ctx)
        model = {name: a + STEPS[site] for name, a in from_shareable(shareable).data.items()}
        meta = {MetaKey.NUM_STEPS_CURRENT_ROUND: 5}
        if site == "south":
            meta[MetaKey.INITIAL_METRICS] = {"rows": [0.5] * 40}
        return DXO(DataKind.WEIGHTS, model, meta).to_shareable()


class Halving(FedAvg):
    """Takes a step of its own and announces no model, as the controller of FedOpt does."""

    def update_model(self, model, aggr_result):
        model.params = {name: array / 2 for name, array in aggr_result.params.items()}
        return model


def build(kind):
    job = FedJob(kind)
    job.to_server(NPModelPersistor(), id="persistor")
    if kind == "stock":
        job.to_server(FedAvg(num_clients=2, num_rounds=1))
        job.to_server(PercentilePrivacy(0, 4.0), tasks=["train"], filter_type=FilterType.TASK_DATA)
        job.to_clients(NPTrainer(), tasks=["train"])
        return job
    job.to_server(FullModelShareableGenerator(), id="shareable_generator")
    job.to_server(Halving(num_clients=2, num_rounds=1), id="halving")
    job.to_server(Cyclic(num_clients=2, num_rounds=1), id="cyclic")
    job.to_server(CyclicController(num_rounds=1), id="relay")
    job.to_server(CrossSiteModelEval(), id="evaluation")
    job.to_clients(Site(), tasks=["train", "validate", "submit_model"])
    job.to_clients(ConvertToFedEvent(["analytix_log_stats"]))
    return job


def main(folder, kind):
    from fedaudit.nvflare import Recorder, SiteRecorder

    job = build(kind)
    Recorder(Path(folder, "recording")).add_to(job)
    SiteRecorder(Path(folder, "own"), sites=2).add_to(job)
    job.simulator_run(str(Path(folder, "workspace")), clients=list(STEPS), threads=2)


if __name__ == "__main__":
    from workflows import main

    main(*sys.argv[1:])
