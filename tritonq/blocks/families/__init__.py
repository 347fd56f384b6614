"""One file for each family of models. A forward that several families share is in the file of the first to have it."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
