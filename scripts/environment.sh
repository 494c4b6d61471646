# Sourced by the other scripts. Creates .venv on first use, installs the project with the given extras, and activates it.
# pip installs, unless NOISYREP_UV is the path of uv.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
    local venv=${NOISYREP_VENV:-$root/.venv} python=${PYTHON:-python3} extras=${1:-} wanted
    if [ ! -x "$venv/bin/python" ]; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "noisyrep needs Python 3.11 or later. Name one, as in: PYTHON=python3.12 $0" >&2
            exit 2
        fi
        "$python" -m venv "$venv"
    fi
    wanted=$(cat "$root/settings.ini" "$root/setup.py" | cksum)
    if [ "$(cat "$venv/installed$extras" 2>/dev/null)" != "$wanted $root" ]; then
        echo "Installing into $venv. The first time takes a few minutes." >&2
        local pip=("$venv/bin/python" -m pip)
        [ -z "${NOISYREP_UV:-}" ] || pip=(env VIRTUAL_ENV="$venv" "$NOISYREP_UV" pip)
        "${pip[@]}" install --quiet --editable "$root${extras:+[$extras]}" >&2
        echo "$wanted $root" >"$venv/installed$extras"
    fi
    export PATH="$venv/bin:$PATH"
}
