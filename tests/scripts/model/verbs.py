"""Checks the data of each work request that rdma-core's erdma provider can post.

perftest and rping leave immediates, gathers, atomic results and deep MTTs unchecked. Our driver
shares its layouts with the model, so only Linux can show that they are right.

usage: verbs.py respond|request ADDRESS PORT
"""

import ctypes
import mmap
import random
import struct
import sys
import time
from pathlib import Path

from pyverbs import enums as verbs
from pyverbs.cm_enums import RAI_PASSIVE, RDMA_PS_TCP
from pyverbs.cmid import CMID, AddrInfo, ConnParam
from pyverbs.cq import CQ
from pyverbs.mr import MR
from pyverbs.qp import QP, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

PAGE = 4096
ALL_RIGHTS = (
    verbs.IBV_ACCESS_LOCAL_WRITE
    | verbs.IBV_ACCESS_REMOTE_WRITE
    | verbs.IBV_ACCESS_REMOTE_READ
    | verbs.IBV_ACCESS_REMOTE_ATOMIC
)
# Just large enough for an MTT of each level, from 0 to 3.
REGION_PAGES = [3, 5, 512 + 1, 512**2 + 1]
SCATTERED_PAGES = [0, 2, 4, 1, 3]
FIRST_PAGE_OFFSET = 1000
# Where a region ends, and its key.
ADVERTISEMENT = struct.Struct("<QI")
# Placed at a region's end, it crosses from the last table but one into the last.
SPAN = PAGE + 8
OFFERED, WRITTEN = (random.Random(seed).randbytes(SPAN) for seed in (1, 2))
GATHERED = [(600, 7), (0, 1), (4090, 12), (50, 0), (9, 30), (300, 5)]
IMMEDIATE = 0x01020304
COUNTER = struct.Struct("<Q")
IS_ROCE = "RNIC" not in next(Path("/sys/class/infiniband").glob("*/node_type")).read_text()


class End:
    def __init__(self, owner):
        self.pd, self.cq = owner.pd, CQ(owner.context, 16)
        limits = QPCap(max_send_wr=8, max_recv_wr=8, max_send_sge=6, max_inline_data=96)
        self.qp = QP(self.pd, QPInitAttr(verbs.IBV_QPT_RC, scq=self.cq, rcq=self.cq, cap=limits))
        self.parameters = ConnParam(qp_num=self.qp.qp_num)
        self.mappings = []

    def enter(self, connection: CMID, *states: int) -> None:
        """In iWARP mode the kernel's connection manager does this itself."""
        for state in states if IS_ROCE else ():
            self.qp.modify(*connection.init_qp_attr(state))

    def register(self, pages):
        memory = mmap.mmap(-1, pages * PAGE, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        # Faulted in out of order, the frames are not adjacent, so Linux cannot merge them.
        for page in SCATTERED_PAGES:
            if page < pages:
                memory[page * PAGE] = 0
        self.mappings.append(memory)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + FIRST_PAGE_OFFSET
        return MR(self.pd, pages * PAGE - FIRST_PAGE_OFFSET, ALL_RIGHTS, address=start)

    def receive(self):
        mr = self.register(1)
        self.qp.post_recv(RecvWR(sg=[SGE(mr.buf, mr.length, mr.lkey)], num_sge=1))
        return mr

    def complete(self):
        while not (completions := self.cq.poll()[1]):
            time.sleep(0.01)
        assert completions[0].status == verbs.IBV_WC_SUCCESS, str(completions[0])
        return completions[0]

    def run(self, opcode, mr, parts, flags=0, remote=None, atomic=None):
        sges = [SGE(mr.buf + offset, length, mr.lkey) for offset, length in parts]
        flags |= verbs.IBV_SEND_SIGNALED
        request = SendWR(opcode=opcode, sg=sges, num_sge=len(sges), send_flags=flags)
        request.imm_data = IMMEDIATE
        if atomic:
            request.set_wr_atomic(*remote, *atomic)
        elif remote:
            request.set_wr_rdma(*remote)
        self.qp.post_send(request)
        self.complete()


def respond(address, port):
    local = AddrInfo(src=address, src_service=port, port_space=RDMA_PS_TCP, flags=RAI_PASSIVE)
    listener = CMID(local)
    listener.listen()
    connection = listener.get_request()
    end = End(listener)
    end.enter(connection, verbs.IBV_QPS_INIT, verbs.IBV_QPS_RTR, verbs.IBV_QPS_RTS)
    inboxes = [end.receive() for _ in range(3)]
    connection.accept(end.parameters)

    regions, outbox = [end.register(pages) for pages in REGION_PAGES], end.register(1)
    for index, mr in enumerate(regions):
        mr.write(OFFERED, SPAN, mr.length - SPAN)
        advertisement = ADVERTISEMENT.pack(mr.buf + mr.length, mr.rkey)
        outbox.write(advertisement, ADVERTISEMENT.size, index * ADVERTISEMENT.size)
    # The requester answers only after this completes, so the completions keep their order.
    end.run(verbs.IBV_WR_SEND, outbox, [(0, len(regions) * ADVERTISEMENT.size)])

    gathered = b"".join(WRITTEN[offset:][:length] for offset, length in GATHERED)
    for inbox, data in zip(inboxes, [gathered, WRITTEN[:96]]):
        completion = end.complete()
        assert completion.opcode == verbs.IBV_WC_RECV and completion.imm_data == IMMEDIATE
        assert inbox.read(completion.byte_len, 0) == data
    completion = end.complete()
    assert completion.opcode == verbs.IBV_WC_RECV_RDMA_WITH_IMM
    assert (completion.imm_data, completion.byte_len) == (IMMEDIATE, SPAN)
    for mr in regions:
        assert mr.read(SPAN + 1, mr.length - SPAN - 1) == b"\0" + WRITTEN, mr.length


def request(address, port):
    connection = CMID(AddrInfo(dst=address, dst_service=port, port_space=RDMA_PS_TCP))
    end = End(connection)
    end.enter(connection, verbs.IBV_QPS_INIT)
    inbox, source, sink = end.receive(), end.register(2), end.register(2)
    source.write(WRITTEN, SPAN)
    connection.connect(end.parameters)
    end.enter(connection, verbs.IBV_QPS_INIT, verbs.IBV_QPS_RTR, verbs.IBV_QPS_RTS)
    if IS_ROCE:
        connection.establish()
    advertisements = ADVERTISEMENT.iter_unpack(inbox.read(end.complete().byte_len, 0))

    for region_end, key in advertisements:
        tail = (key, region_end - SPAN)
        sink.write(bytes(SPAN), SPAN)
        end.run(verbs.IBV_WR_RDMA_READ, sink, [(0, SPAN)], remote=tail)
        assert sink.read(SPAN, 0) == OFFERED
        end.run(verbs.IBV_WR_RDMA_WRITE, source, [(0, 9), (9, SPAN - 9)], remote=tail)

    counter = (key, region_end - 2 * PAGE)
    for opcode, operands, before in [
        (verbs.IBV_WR_ATOMIC_FETCH_AND_ADD, [0x1FF], 0),
        (verbs.IBV_WR_ATOMIC_CMP_AND_SWP, [1, 5], 0x1FF),
        (verbs.IBV_WR_ATOMIC_CMP_AND_SWP, [0x1FF, 1 << 40], 0x1FF),
        (verbs.IBV_WR_ATOMIC_FETCH_AND_ADD, [1], 1 << 40),
    ]:
        end.run(opcode, sink, [(0, COUNTER.size)], remote=counter, atomic=operands)
        assert sink.read(COUNTER.size, 0) == COUNTER.pack(before), (opcode, operands)

    end.run(verbs.IBV_WR_SEND_WITH_IMM, source, GATHERED, verbs.IBV_SEND_FENCE)
    end.run(verbs.IBV_WR_SEND_WITH_IMM, source, [(0, 96)], verbs.IBV_SEND_INLINE)
    end.run(verbs.IBV_WR_RDMA_WRITE_WITH_IMM, source, [(0, SPAN)], remote=tail)


{"respond": respond, "request": request}[sys.argv[1]](*sys.argv[2:])
