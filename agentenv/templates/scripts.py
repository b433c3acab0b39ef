"""Shell scripts that prepare an image for use as a sandbox.

The scripts run as root in the tools drive's BusyBox, so they need neither the network nor any
program in the image. Client input is passed to them only as arguments. The setup scripts are part
of build cache keys, so an edit invalidates cached builds.
"""

from agentenv.addresses import GATEWAY_ADDRESS
from agentenv.guest import protocol
from agentenv.guest.boot import HOSTNAME
from agentenv.sandbox.vm.guest_channel import GuestChannel
from agentenv.sandbox.vm.guest_commands import build_start_request, get_command_output

BUSYBOX_PATH = f"{protocol.TOOLS_MOUNT_PATH}/bin/busybox"
BASH_PATH = f"{protocol.TOOLS_MOUNT_PATH}/bin/bash-static"
_SCRIPT_TIMEOUT_SECONDS = 600

RUNTIME_SETUP_SCRIPT = rf"""
    mkdir -p /etc /root; cd /etc
    [ -e /tmp ] || mkdir -m 1777 /tmp
    rm -f resolv.conf hostname
    echo nameserver {GATEWAY_ADDRESS} > resolv.conf; echo {HOSTNAME} > hostname
    printf '127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n' > .new
    [ ! -f hosts ] || cat hosts >> .new
    mv .new hosts
    # The SDK runs every command with bash.
    [ -e /bin/bash ] || [ ! -e /bin/sh ] || {{ rm -f /bin/bash; cp {BASH_PATH} /bin/bash; }}
    # Most profiles overwrite PATH, and then read profile.d.
    if [ -f profile ]; then
        {{ echo '_given_path=$PATH'; cat profile; }} > .new; cat .new > profile; rm .new
        mkdir -p profile.d
        printf '%s\n' 'PATH=${{_given_path:-$PATH}}; unset _given_path' \
            'export SHELL=/bin/bash' > profile.d/00-agentenv.sh
    fi
    [ -z "$1" ] || mkdir -p "$1"
"""
"""Configures an image as a container runtime would. `$1` is a directory to create, or empty."""

ADD_USER_SCRIPT = r"""
    cd /etc
    has_entry() { awk -F: -v name="$1" '$1 == name { found = 1 } END { exit !found }' "$2"; }
    find_unused_id() {
        awk -F: '{ used[$3] } END { for (n = 1000; n in used;) n++; print n }' "$@"
    }
    append() { [ ! -e "$2" ] || { [ -z "$(tail -c 1 "$2")" ] || echo; echo "$1"; } >> "$2"; }
    touch passwd group
    has_entry root passwd || append root:x:0:0:root:/root:/bin/sh passwd
    has_entry root group || append root:x:0: group
    case $1 in
        *[!0-9]*) id=$(find_unused_id passwd group) ;;
        *) id=$1 name=$(awk -F: -v id="$1" '$3 == id { print $1; exit }' passwd)
            set -- "${name:-user$id}" ;;
    esac
    if ! has_entry "$1" passwd; then
        has_entry "$1" group || { append "$1:x:$id:" group; append "$1:!::" gshadow; }
        group=$(awk -F: -v name="$1" '$1 == name { print $3; exit }' group)
        append "$1:x:$id:$group::/home/$1:/bin/bash" passwd
        append "$1:*:::::::" shadow
        if [ ! -e "/home/$1" ]; then
            mkdir -p "/home/$1"
            [ ! -d skel ] || cp -a skel/. "/home/$1"
            chown -Rh "$id:$group" "/home/$1"
        elif [ "$(stat -c %u "/home/$1")" = 0 ]; then
            chown "$id:$group" "/home/$1"
        fi
    fi
"""
"""Creates an account, unless it exists. `$1` is the user name or the numeric user ID."""

# The links are in /usr/local/sbin to take precedence in PATH over the image's power commands, which
# would signal an init system that is not running.
LINK_POWER_COMMANDS_SCRIPT = f"""
    mkdir -p /usr/local/sbin
    for program in {protocol.TOOLS_MOUNT_PATH}/power/*; do
        [ -e "/usr/local/sbin/${{program##*/}}" ] || ln -sf "$program" /usr/local/sbin/
    done
"""

TEMPLATE_SETUP_SCRIPT = rf"""
    {RUNTIME_SETUP_SCRIPT}
    set -- user
    {ADD_USER_SCRIPT}
    sed -i -E '/^(sudo|wheel):/ {{ /[:,]user(,|$)/ b; s/[^:]$/&,/; s/$/user/; }}' group
    mkdir -p sudoers.d /code /usr/local
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > sudoers.d/user; chmod 440 sudoers.d/user
    mkdir -p /usr/bin
    for program in {protocol.TOOLS_MOUNT_PATH}/stand-ins/*; do
        for directory in /usr/local/bin /usr/sbin /usr/bin /sbin /bin; do
            [ ! -e "$directory/${{program##*/}}" ] || continue 2
        done
        ln -sf "$program" /usr/bin/  # Installing the program's package replaces this link.
    done
    {LINK_POWER_COMMANDS_SCRIPT}
    # For pip and npm. Changing only directories avoids downloading a lazily loaded image's files.
    find /code /usr/local/ -xdev -type d ! -perm -777 -exec chmod a+rwx {{}} +
"""
"""Provisions a template as E2B does, but without installing packages."""


async def run_busybox_script(channel: GuestChannel, script: str, *arguments: str) -> None:
    """Run `script` with `arguments` as root in the guest. Raises `GuestError` if it fails."""
    argv = BUSYBOX_PATH, "sh", "-ec", script, "sh", *arguments
    request = build_start_request(*argv, timeout_ms=1000 * _SCRIPT_TIMEOUT_SECONDS)
    await get_command_output(channel, request)
