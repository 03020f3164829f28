"""Every private torch or JAX name and every version switch, each with its reason."""

from hitorch._compat.versions import require_supported_versions

require_supported_versions()
