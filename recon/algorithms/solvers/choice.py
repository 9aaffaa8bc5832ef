"""The iterative methods, by the names that `algorithm=` takes."""

from recon.algorithms.solvers.base import Solver
from recon.algorithms.solvers.cgls import Cgls
from recon.algorithms.solvers.sirt import Sirt
from recon.algorithms.solvers.tv import Tv

SOLVERS: dict[str, type[Solver]] = {"sirt": Sirt, "cgls": Cgls, "tv": Tv}
