from .errors import DtmreconError as DtmreconError
from .errors import InputError as InputError
from .geometry import Field as Field
from .geometry import Grid as Grid
from .geometry import Mesh as Mesh
from .geometry import PointCloud as PointCloud
from .measure.dtm import DTM as DTM
