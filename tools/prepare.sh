# Sourced by the other tools: installs what is missing, and returns quickly if nothing is missing.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
PATH=$PATH:/usr/sbin:/sbin
source "$root/tools/toolchain.sh"

# The node needs root, and so does installing packages.
if ((EUID != 0)); then
    export INVOKING_USER_PATH=$PATH  # sudo replaces PATH with its secure_path.
    preserved_variables=("${!AGENTENV_@}" CI INVOKING_USER_PATH)
    exec sudo --preserve-env="$(IFS=,; echo "${preserved_variables[*]}")" "$0" "$@"
fi

install_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "Install your system's equivalents of these Debian packages: $*" >&2
        exit 1
    fi
    echo "Installing $*" >&2
    apt-get update -qq >&2 || echo "Some package lists could not be updated." >&2
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >&2
}

# ensure_programs PROGRAM:PACKAGE... installs the packages whose programs are missing.
ensure_programs() {
    local missing_packages=() pair
    for pair; do
        command -v "${pair%:*}" >/dev/null || [[ -e ${pair%:*} ]] || missing_packages+=("${pair#*:}")
    done
    ((${#missing_packages[@]} == 0)) || install_packages "${missing_packages[@]}"
}

# install_project NAME REQUIREMENT installs the checkout, unless its dependencies are unchanged.
install_project() {
    local stamp=$venv/installed-$1 expected
    local pip=("$venv/bin/python" -m pip install -qq --constraint constraints.txt)
    expected=$root$python_version$(<"$root/pyproject.toml")$(<"$root/constraints.txt")
    [[ -f $stamp && -x $venv/bin/python && $(<"$stamp") == "$expected" ]] && return
    echo "Installing Python packages into $venv" >&2
    (
        cd "$root"
        flock 9
        ensure_venv
        if ! "${pip[@]}" --only-binary=lz4 lz4 2>/dev/null; then  # No wheel: pip must compile it.
            ensure_compiler
            ensure_programs "$("$venv/bin/python" -c 'import sysconfig
print(sysconfig.get_path("include"))')/Python.h:libpython$python_version-dev"
        fi
        "${pip[@]}" --editable "$2" >&2
        echo "$expected" >"$stamp"
    ) 9<"$root/constraints.txt"
}

ensure_programs bwrap:bubblewrap mmdebstrap:mmdebstrap \
    mke2fs:e2fsprogs setpriv:util-linux \
    /usr/share/keyrings/debian-archive-keyring.gpg:debian-archive-keyring
