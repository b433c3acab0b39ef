"""The nftables ruleset of a VM's network namespace, which is the same for all VMs.

The rules are encoded as netlink messages. Running `nft` would double the cost of creating a
namespace, and libnftables aborts a process that has more than 1,024 descriptors.
"""

import functools
import socket
from typing import Any

from pyroute2.netlink import NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_REQUEST
from pyroute2.netlink.nfnetlink import NFNL_SUBSYS_NFTABLES, nfgen_msg
from pyroute2.netlink.nfnetlink import nftsocket as nft
from pyroute2.nftables.expressions import genex

from agentenv.network.netlink import LOOPBACK_INDEX, encode_message

MAX_PACKETS_PER_SECOND = 5000
LISTENER_ADDRESS = "127.0.0.1", 1

_TABLE_NAME = "gateway"
_NFNL_MSG_BATCH_BEGIN = 16
_NFNL_MSG_BATCH_END = 17
_PREROUTING_HOOK = 0
_INPUT_HOOK = 1
_TCP_SYN = 0x02
_TCP_ACK = 0x10
_NF_DROP = 0
_NF_ACCEPT = 1
_NFT_CMP_EQ = 0
_NFT_CMP_NEQ = 1
_NFT_PAYLOAD_NETWORK_HEADER = 1
_NFT_PAYLOAD_TRANSPORT_HEADER = 2
_NFT_LIMIT_F_INV = 1

NftExpressions = list[Any]
"""A sequence of pyroute2 expressions. A rule is a concatenation of such sequences."""


def _build_expression(name: str, **fields: object) -> NftExpressions:
    return [genex(name, fields)]


def _build_data_value(data: bytes) -> object:
    return {"attrs": [("NFTA_DATA_VALUE", data)]}


def _build_verdict(verdict_code: int) -> NftExpressions:
    verdict = {"attrs": [("NFTA_VERDICT_CODE", verdict_code)]}
    return _build_expression("immediate", dreg=0, data={"attrs": [("NFTA_DATA_VERDICT", verdict)]})


def _build_payload_load(header_base: int, *, offset: int, length: int) -> NftExpressions:
    return _build_expression("payload", dreg=1, base=header_base, offset=offset, len=length)


def _build_comparison(load: NftExpressions, operator: int, data: bytes) -> NftExpressions:
    """Compare the value that `load` writes to register 1 with `data`."""
    return load + _build_expression("cmp", sreg=1, op=operator, data=_build_data_value(data))


def _build_listener_redirect() -> NftExpressions:
    host, port = LISTENER_ADDRESS
    return (
        _build_expression("immediate", dreg=1, data=_build_data_value(socket.inet_aton(host)))
        + _build_expression("immediate", dreg=2, data=_build_data_value(port.to_bytes(2)))
        + _build_expression("tproxy", family=socket.AF_INET, reg_addr=1, reg_port=2)
    )


def _build_chains(guest_address: str) -> dict[int, list[NftExpressions]]:
    """Return the rules of each chain, by netfilter hook."""
    load_input_interface = _build_expression("meta", dreg=1, key=nft.Meta.NFT_META_IIF)
    load_source_address = _build_payload_load(_NFT_PAYLOAD_NETWORK_HEADER, offset=12, length=4)
    load_protocol = _build_payload_load(_NFT_PAYLOAD_NETWORK_HEADER, offset=9, length=1)
    load_syn_ack_flags = _build_payload_load(_NFT_PAYLOAD_TRANSPORT_HEADER, offset=13, length=1)
    load_syn_ack_flags += _build_expression(
        "bitwise",
        sreg=1,
        dreg=1,
        len=1,
        mask=_build_data_value(bytes([_TCP_SYN | _TCP_ACK])),
        xor=_build_data_value(b"\0"),
    )

    is_from_node = _build_comparison(
        load_input_interface, _NFT_CMP_EQ, LOOPBACK_INDEX.to_bytes(4, "little")
    )
    is_spoofed = _build_comparison(
        load_source_address, _NFT_CMP_NEQ, socket.inet_aton(guest_address)
    )
    is_tcp = _build_comparison(load_protocol, _NFT_CMP_EQ, bytes([socket.IPPROTO_TCP]))
    is_syn = _build_comparison(load_syn_ack_flags, _NFT_CMP_EQ, bytes([_TCP_SYN]))
    is_not_syn = _build_comparison(load_syn_ack_flags, _NFT_CMP_NEQ, bytes([_TCP_SYN]))
    exceeds_rate_limit = _build_expression(
        "limit",
        rate=MAX_PACKETS_PER_SECOND,
        unit=1,
        burst=MAX_PACKETS_PER_SECOND,
        flags=_NFT_LIMIT_F_INV,
    )

    drop = _build_verdict(_NF_DROP)
    accept = _build_verdict(_NF_ACCEPT)
    copy_to_node = _build_expression("log", group=0)
    return {
        _INPUT_HOOK: [
            is_from_node + accept,
            is_spoofed + drop,
            is_tcp + is_not_syn + accept,
            exceeds_rate_limit + drop,
            copy_to_node + drop,
        ],
        _PREROUTING_HOOK: [is_from_node + is_tcp + is_syn + _build_listener_redirect()],
    }


def _encode_batch_delimiter(message_type: int) -> bytes:
    return encode_message(nfgen_msg(), message_type, NLM_F_REQUEST, res_id=NFNL_SUBSYS_NFTABLES)


@functools.cache
def encode_ruleset(guest_address: str) -> bytes:
    """Return the netlink batch that installs the ruleset.

    The kernel acknowledges only the last change, unless an earlier one fails.
    """
    changes: list[tuple[Any, int, dict[str, Any]]] = [
        (nft.nft_table_msg(), nft.NFT_MSG_NEWTABLE, {"NFTA_TABLE_NAME": _TABLE_NAME})
    ]
    for hook, rules in _build_chains(guest_address).items():
        chain_name = f"hook{hook}"
        chain_fields = {
            "NFTA_CHAIN_TABLE": _TABLE_NAME,
            "NFTA_CHAIN_NAME": chain_name,
            "NFTA_CHAIN_HOOK": {"attrs": [("NFTA_HOOK_HOOKNUM", hook), ("NFTA_HOOK_PRIORITY", 0)]},
            "NFTA_CHAIN_TYPE": "filter",
        }
        changes.append((nft.nft_chain_msg(), nft.NFT_MSG_NEWCHAIN, chain_fields))
        for rule in rules:
            rule_fields = {
                "NFTA_RULE_TABLE": _TABLE_NAME,
                "NFTA_RULE_CHAIN": chain_name,
                "NFTA_RULE_EXPRESSIONS": rule,
            }
            changes.append((nft.nft_rule_msg(), nft.NFT_MSG_NEWRULE, rule_fields))
    batch = _encode_batch_delimiter(_NFNL_MSG_BATCH_BEGIN)
    for index, (message, operation, fields) in enumerate(changes):
        flags = NLM_F_REQUEST | NLM_F_CREATE | NLM_F_APPEND
        if index == len(changes) - 1:
            flags |= NLM_F_ACK
        message_type = NFNL_SUBSYS_NFTABLES << 8 | operation
        batch += encode_message(message, message_type, flags, nfgen_family=socket.AF_INET, **fields)
    return batch + _encode_batch_delimiter(_NFNL_MSG_BATCH_END)
