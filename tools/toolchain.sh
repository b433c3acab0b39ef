# Sourced by prepare.sh: finds or installs Python, a C compiler and Node.js.
python_version=$(<"$root/.python-version")

# list_programs NAME prints every match in root's PATH, then in that of the user who ran sudo.
list_programs() {
    PATH=$PATH${INVOKING_USER_PATH:+:$INVOKING_USER_PATH} type -aP "$1" || true
}

# create_conda_environment DIRECTORY SPEC fails if micromamba is not installed.
create_conda_environment() {
    local micromamba
    read -r micromamba < <(list_programs micromamba) || return
    echo "Installing $2 into $1" >&2
    "$micromamba" create -qy --override-channels -c conda-forge -p "$1" "$2" >&2
}

is_supported_python() {
    "$1" -c 'import sys, ensurepip; sys.exit("%d.%d" % sys.version_info[:2] != sys.argv[1])' \
        "$python_version" 2>/dev/null
}

# Sets $python. `sudo tools/run` passes no PATH, so uv's and pyenv's directories are searched too.
find_python() {
    local name=python$python_version user_home candidates
    user_home=$(getent passwd "${SUDO_USER:-root}" | cut -d: -f6)
    mapfile -t candidates < <(list_programs "$name")
    for python in "${candidates[@]}" "$user_home/.local/bin/$name" \
        "$user_home"/{.local/share/uv/python,.pyenv/versions}/*/bin/"$name" \
        "$root"/.cache/python/*/bin/"$name"; do
        is_supported_python "$python" && return
    done
    return 1
}

install_python_with_uv() {
    local uv
    if ! read -r uv < <(list_programs uv); then
        uv=$root/.cache/uv/bin/uv
        /usr/bin/python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv || return
        /usr/bin/python3 -m venv --clear "$root/.cache/uv" || return
        "$root/.cache/uv/bin/pip" install -qq --constraint "$root/constraints.txt" uv >&2 || return
    fi
    "$uv" python install --no-bin --install-dir "$root/.cache/python" "$python_version" >&2
}

# Sets $python, after installing Python into .cache/python if the host has no suitable version.
ensure_python() {
    find_python && return
    create_conda_environment "$root/.cache/python/conda" "python=$python_version" ||
        install_python_with_uv || true
    find_python && return
    echo "AgentENV needs python$python_version in PATH: \`uv python install $python_version\`" \
        "installs it." >&2
    exit 1
}

# Creates $venv, or replaces one that is incomplete or belongs to another version of Python.
ensure_venv() {
    is_supported_python "$venv/bin/python" && "$venv/bin/pip" --version &>/dev/null && return
    ensure_python
    "$python" -m venv --clear "$venv"
}

ensure_compiler() {
    ensure_programs gcc:gcc /usr/include/stdio.h:libc6-dev
}

# ensure_node VERSION prepends the directory of that Node.js release, or a later one, to PATH.
ensure_node() {
    local node candidates conda_prefix=$root/.cache/nodejs-$1
    mapfile -t candidates < <(list_programs node)
    for node in "${candidates[@]}" "$conda_prefix/bin/node"; do
        if "$node" -e "process.exit(parseInt(process.versions.node) < $1 ? 1 : 0)" 2>/dev/null; then
            [[ $node == "$(type -P node)" ]] || PATH=${node%/*}:$PATH
            return
        fi
    done
    if ! create_conda_environment "$conda_prefix" "nodejs=$1"; then
        echo "The tests need Node.js $1 in PATH: \`nvm install $1\` installs it." >&2
        exit 1
    fi
    PATH=$conda_prefix/bin:$PATH
}
