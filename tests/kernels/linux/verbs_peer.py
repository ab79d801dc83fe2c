"""Follows the `verbs` kernel through its cases, on rdma-core. crossing.rs has the protocol."""

import socket
import struct
import sys
import time
from collections import deque, namedtuple
from pathlib import Path

import pyverbs.cm_enums as cm
import pyverbs.enums as ibv
from pyverbs.cmid import CMID, AddrInfo, ConnParam
from pyverbs.cq import CQ
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

IS_ROCE = "RNIC" not in next(Path("/sys/class/infiniband").glob("*/node_type")).read_text()
DEPTH, SLOT_SIZE = 8, 8192
BUFFER_SIZE, OFFSET, GAP = 16384, 4088, 100
OLD_VALUE, OPERAND = 0x0102_0304_FFFF_FFF0, 0x1000_0000_0000_0021
PLACE, CASE = struct.Struct(">QII"), struct.Struct("<BBBBII")
ALL_RIGHTS = (
    ibv.IBV_ACCESS_LOCAL_WRITE
    | ibv.IBV_ACCESS_REMOTE_READ
    | ibv.IBV_ACCESS_REMOTE_WRITE
    | ibv.IBV_ACCESS_REMOTE_ATOMIC
)

END, SEND, SEND_IMM, WRITE, WRITE_IMM, READ, SWAP_MATCH, SWAP_MISS, ADD = range(9)
# Each verb's opcode in a request, and in its completion.
OPCODES = {
    SEND: (ibv.IBV_WR_SEND, ibv.IBV_WC_SEND),
    SEND_IMM: (ibv.IBV_WR_SEND_WITH_IMM, ibv.IBV_WC_SEND),
    WRITE: (ibv.IBV_WR_RDMA_WRITE, ibv.IBV_WC_RDMA_WRITE),
    WRITE_IMM: (ibv.IBV_WR_RDMA_WRITE_WITH_IMM, ibv.IBV_WC_RDMA_WRITE),
    READ: (ibv.IBV_WR_RDMA_READ, ibv.IBV_WC_RDMA_READ),
    SWAP_MATCH: (ibv.IBV_WR_ATOMIC_CMP_AND_SWP, ibv.IBV_WC_COMP_SWAP),
    SWAP_MISS: (ibv.IBV_WR_ATOMIC_CMP_AND_SWP, ibv.IBV_WC_COMP_SWAP),
    ADD: (ibv.IBV_WR_ATOMIC_FETCH_AND_ADD, ibv.IBV_WC_FETCH_ADD),
}
# Each atomic's two operands, and the value that it leaves.
ATOMICS = {
    SWAP_MATCH: ((OLD_VALUE, OPERAND), OPERAND),
    SWAP_MISS: ((OLD_VALUE + 1, OPERAND), OLD_VALUE),
    ADD: ((OPERAND, 0), OLD_VALUE + OPERAND),
}


class Case(namedtuple("Case", "verb leader_acts inline pieces length number")):
    def data(self):
        return bytes((index + 7 * self.number) % 251 + 1 for index in range(self.length))

    def target_bytes(self):
        """What the target holds at OFFSET before the request, and after it."""
        if self.verb in ATOMICS:
            return struct.pack("<Q", OLD_VALUE), struct.pack("<Q", ATOMICS[self.verb][1])
        if self.verb == READ:
            return self.data(), self.data()
        return b"", self.data() if self.verb in (WRITE, WRITE_IMM) else b""

    def flags(self):
        return (
            ibv.IBV_SEND_SIGNALED
            | (ibv.IBV_SEND_INLINE if self.inline else 0)
            | (ibv.IBV_SEND_FENCE if self.number & 1 else 0)
            | (ibv.IBV_SEND_SOLICITED if self.number & 2 else 0)
        )


class Channel:
    """A connected QP that always has receives posted."""

    def __init__(self, address, port):
        self.id = CMID(AddrInfo(dst=address, dst_service=port, port_space=cm.RDMA_PS_TCP))
        self.pd = PD(self.id.context)
        self.cq = CQ(self.id.context, 4 * DEPTH)
        sizes = QPCap(DEPTH, DEPTH, max_send_sge=6, max_recv_sge=1, max_inline_data=96)
        self.qp = QP(self.pd, QPInitAttr(ibv.IBV_QPT_RC, scq=self.cq, rcq=self.cq, cap=sizes))
        self.inbox = MR(self.pd, DEPTH * SLOT_SIZE, ibv.IBV_ACCESS_LOCAL_WRITE)
        self.outbox = MR(self.pd, PLACE.size, 0)
        self.messages = deque()
        self.enter(ibv.IBV_QPS_INIT)
        for slot in range(DEPTH):
            self.offer(slot)
        self.id.connect(ConnParam(qp_num=self.qp.qp_num))
        self.enter(ibv.IBV_QPS_INIT, ibv.IBV_QPS_RTR, ibv.IBV_QPS_RTS)
        if IS_ROCE:
            self.id.establish()

    def enter(self, *states: int) -> None:
        """In iWARP mode the kernel's connection manager does this itself."""
        for state in states if IS_ROCE else ():
            self.qp.modify(*self.id.init_qp_attr(state))

    def offer(self, slot):
        sge = SGE(self.inbox.buf + slot * SLOT_SIZE, SLOT_SIZE, self.inbox.lkey)
        self.qp.post_recv(RecvWR(slot, 1, [sge]))

    def take_completion(self):
        """Gives the next completion if it is a send's, and else files its message."""
        while not (completions := self.cq.poll()[1]):
            time.sleep(0.001)
        (completion,) = completions
        assert completion.status == ibv.IBV_WC_SUCCESS, str(completion)
        if not completion.opcode & ibv.IBV_WC_RECV:
            return completion
        length = completion.byte_len if completion.opcode == ibv.IBV_WC_RECV else 0
        self.messages.append((completion, self.inbox.read(length, completion.wr_id * SLOT_SIZE)))
        self.offer(completion.wr_id)
        return None

    def run(self, request):
        self.qp.post_send(request)
        while (completion := self.take_completion()) is None:
            pass
        return completion

    def tell(self, message=b""):
        self.outbox.write(message, len(message))
        self.run(SendWR(num_sge=1, sg=[SGE(self.outbox.buf, len(message), self.outbox.lkey)]))

    def receive(self):
        while not self.messages:
            assert self.take_completion() is None, "a stray completion"
        return self.messages.popleft()

    def hear(self, size=0):
        _, message = self.receive()
        assert len(message) == size, message
        return message


class Side:
    def __init__(self, channel):
        self.channel = channel
        self.buffer = MR(channel.pd, BUFFER_SIZE, ALL_RIGHTS)
        channel.tell(PLACE.pack(self.buffer.buf, self.buffer.rkey, BUFFER_SIZE))
        address, self.key, _ = PLACE.unpack(channel.hear(PLACE.size))
        self.target = address + OFFSET

    def play(self, case):
        self.buffer.write(bytes(BUFFER_SIZE), BUFFER_SIZE)
        if case.leader_acts:
            self.be_target(case)
        else:
            self.channel.hear()
            self.act(case)
            self.channel.tell()

    def act(self, case):
        data, fetches, sges = case.data(), case.verb >= READ, []
        pieces = max(case.pieces, 1)  # pyverbs refuses a request with no SGE.
        size = case.length // pieces
        for index in range(pieces):
            start = index * (size + GAP)
            if not fetches:
                self.buffer.write(data[index * size :], size, start)
            sges.append(SGE(self.buffer.buf + start, size, self.buffer.lkey))
        opcode, completes_as = OPCODES[case.verb]
        request = SendWR(opcode=opcode, num_sge=len(sges), sg=sges, send_flags=case.flags())
        request.imm_data = socket.htonl(case.number)
        if case.verb in ATOMICS:
            request.set_wr_atomic(self.key, self.target, *ATOMICS[case.verb][0])
        else:
            request.set_wr_rdma(self.key, self.target)
        assert self.channel.run(request).opcode == completes_as, case
        if fetches:
            self.expect_only(0, case.target_bytes()[0], case)

    def be_target(self, case):
        before, after = case.target_bytes()
        self.buffer.write(before, len(before), OFFSET)
        self.channel.tell()
        if case.verb in (SEND, SEND_IMM, WRITE_IMM):
            self.expect_message(case)
        self.channel.hear()
        self.expect_only(OFFSET, after, case)

    def expect_message(self, case):
        completion, message = self.channel.receive()
        if case.verb == WRITE_IMM:
            assert completion.opcode == ibv.IBV_WC_RECV_RDMA_WITH_IMM, case
        else:
            assert (completion.opcode, message) == (ibv.IBV_WC_RECV, case.data()), case
        assert completion.byte_len == case.length, case
        has_immediate = bool(completion.wc_flags & ibv.IBV_WC_WITH_IMM)
        assert has_immediate == (case.verb != SEND), case
        assert not has_immediate or socket.ntohl(completion.imm_data) == case.number, case

    def expect_only(self, offset, content, case):
        expected = (bytes(offset) + content).ljust(BUFFER_SIZE, b"\0")
        assert self.buffer.read(BUFFER_SIZE, 0) == expected, f"wrong memory after {case}"


def main(address, port):
    channel = Channel(address, port)
    side, count = Side(channel), 0
    while (case := Case(*CASE.unpack(channel.hear(CASE.size)))).verb != END:
        side.play(case)
        count += 1
    channel.id.disconnect()
    print(f"pyverbs checked {count} work requests")


if __name__ == "__main__":
    main(*sys.argv[1:])
