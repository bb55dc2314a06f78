from .api.audit import audit as audit, load_audit as load_audit
from .api.circuits import (
    circuit as circuit,
    edit as edit,
    evaluate_circuits as evaluate_circuits,
    find_shortcuts as find_shortcuts,
)
from .api.compact import (
    export_compact as export_compact,
    study_compact as study_compact,
    train_compact as train_compact,
    verify_compact as verify_compact,
)
from .api.compact_predict import predict_compact as predict_compact
from .api.compare import compare as compare, compare_models as compare_models
from .api.dictionaries import load_features as load_features, load_transcoder as load_transcoder
from .api.evaluate import diagnose as diagnose, evaluate as evaluate
from .api.explain import explain as explain, methods as methods
from .api.export import export as export
from .api.features import (
    build_atlas as build_atlas,
    export_features as export_features,
    find_detectors as find_detectors,
    import_features as import_features,
    rename_features as rename_features,
    sweep_features as sweep_features,
    train_features as train_features,
)
from .api.models import load as load
from .api.occlude import occlude as occlude
from .api.outliner import Outliner as Outliner
from .api.probe import fit_probe as fit_probe
from .api.repair import repair as repair
from .api.sample_data import sample_data as sample_data
from .api.swaps import Swaps as Swaps
from .api.transcoders import (
    evaluate_transcoder as evaluate_transcoder,
    inspect_transcoder as inspect_transcoder,
    replace_mlps as replace_mlps,
    train_transcoder as train_transcoder,
)
from .app.serving import serve as serve
from .audits.audit_result import Audit as Audit
from .data.source import Data as Data
from .errors import InputError as InputError
from .explanations.explanation import Explanation as Explanation
from .models.model import Model as Model
from .rules.recipe import LRP as LRP
from .targets.dense import Detection as Detection, InRegion as InRegion
from .targets.resolving import Contrast as Contrast
from .targets.similarity import Similar as Similar
from .tracing.families import Family as Family, register_family as register_family

__version__: str
