"""Counterfactual explanations for image classifiers."""

# Python 3.15 imports these on first use, so that the command line starts without torch.
__lazy_modules__ = [
    "cfimg.api.audit",
    "cfimg.api.explain",
    "cfimg.api.export",
    "cfimg.api.findings",
    "cfimg.api.saving",
    "cfimg.api.traversal",
    "cfimg.checkpoints",
    "cfimg.data.tabular",
    "cfimg.edits.global_edits",
    "cfimg.edits.edit",
    "cfimg.errors",
    "cfimg.explainer",
    "cfimg.metrics.attribution",
    "cfimg.metrics.per_sample",
    "cfimg.metrics.realism",
    "cfimg.options",
    "cfimg.priors.causal",
    "cfimg.priors.denoiser",
    "cfimg.priors.gaussian",
    "cfimg.priors.prior",
    "cfimg.ranges",
    "cfimg.registry",
    "cfimg.result",
    "cfimg.search.geometry",
    "cfimg.search.problem",
    "cfimg.training.parts",
    "cfimg.training.repair",
]

from cfimg.api.audit import audit as audit
from cfimg.api.explain import explain as explain
from cfimg.api.explain import score as score
from cfimg.api.export import export as export
from cfimg.api.findings import Audit as Audit
from cfimg.api.findings import Finding as Finding
from cfimg.api.findings import load_audit as load_audit
from cfimg.api.saving import plot as plot
from cfimg.api.saving import save as save
from cfimg.api.traversal import plot_traversal as plot_traversal
from cfimg.checkpoints import Checkpoint as Checkpoint
from cfimg.checkpoints import load as load
from cfimg.data.tabular import load_table as load_table
from cfimg.edits.edit import Edit as Edit
from cfimg.edits.global_edits import GlobalEdit as GlobalEdit
from cfimg.errors import CfimgError as CfimgError
from cfimg.explainer import Explainer as Explainer
from cfimg.metrics.attribution import evidence as evidence
from cfimg.metrics.per_sample import measure as measure
from cfimg.metrics.realism import realism as realism
from cfimg.options import Options as Options
from cfimg.options import option as option
from cfimg.priors.causal import fit_table as fit_table
from cfimg.priors.denoiser import load_denoiser as load_denoiser
from cfimg.priors.gaussian import Diagonal as Diagonal
from cfimg.priors.prior import Part as Part
from cfimg.priors.prior import Prior as Prior
from cfimg.ranges import TargetRange as TargetRange
from cfimg.registry import Capability as Capability
from cfimg.registry import register_geometry as register_geometry
from cfimg.registry import register_method as register_method
from cfimg.registry import register_part as register_part
from cfimg.registry import register_search as register_search
from cfimg.result import Result as Result
from cfimg.search.geometry import Geometry as Geometry
from cfimg.search.problem import Method as Method
from cfimg.search.problem import Problem as Problem
from cfimg.search.problem import SearchProblem as SearchProblem
from cfimg.search.problem import Solution as Solution
from cfimg.training.parts import fit_denoiser as fit_denoiser
from cfimg.training.parts import fit_part as fit_part
from cfimg.training.parts import fit_prior as fit_prior
from cfimg.training.parts import fit_vae as fit_vae
from cfimg.training.repair import repair as repair
