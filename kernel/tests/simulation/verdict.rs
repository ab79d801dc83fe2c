//! Judges the reply to an I/O command: its data, and whether its status has an excuse.

use crate::commands::{Kind, Sent};
use crate::harness::{COMPARE_FAILURE, DO_NOT_RETRY, Reply, SUCCESS, status_of};
use crate::mishaps::{CACHE_LOST, INTERNAL_ERROR};
use crate::reference::Volume;
use crate::reservation::CONFLICT;
use crate::scene::{Checked, Promise, Scene};
use crate::tally::Count;

const ABORT_REQUESTED: u16 = 0x007;
const FAILED_FUSED: u16 = 0x009 | DO_NOT_RETRY;
const NAMESPACE_NOT_READY: u16 = 0x082;

pub fn judge(sent: &Sent, reply: &Reply, scene: &mut Scene) -> Checked {
    let life = (sent.tick, scene.reference.tick());
    let Scene {
        reference, tally, ..
    } = scene;
    let (volume, status) = (&mut reference.volumes[sent.volume], status_of(reply));
    let id = volume.namespace.id;
    let Some(access) = sent.kind.access() else {
        tally[Count::ReservationCommand] += 1;
        if status == INTERNAL_ERROR
            && volume.disk.is_some()
            && scene.store_failed_at >= Some(sent.at)
        {
            volume.reservation.was_not_saved();
            return Ok(());
        }
        let has_fenced = volume.reservation.answered(sent.tick, status, life.1)?;
        tally[Count::Fence] += u64::from(has_fenced);
        return Ok(());
    };
    let is_compare = matches!(sent.kind, Kind::Compare { .. });
    let was_served = status == SUCCESS || is_compare && status == COMPARE_FAILURE;
    let is_fenced = volume.reservation.fences(sent.host, access, life);
    tally[Count::FencedCommand] += u64::from(is_fenced);
    let has_outlasted =
        (volume.reservation).has_fenced_since_before_a_cut(sent.host, access, life.1);
    tally[Count::FencedAfterCut] += u64::from(is_fenced && has_outlasted);
    if was_served && is_fenced {
        let how = format!("namespace {id} served host {}, which is fenced", sent.host);
        return Err(Promise::NoBrokenFence.broken(how));
    }
    if !was_served {
        tally[Count::FailedCommand] += 1;
        if !is_excused(sent, status, volume) {
            return Err(Promise::NoDisturbance.broken(format_args!(
                "a command on blocks {id}:{:?} ended with {status:#x}",
                sent.blocks
            )));
        }
    }
    for (number, bytes) in (sent.blocks.clone()).zip(reply.data.chunks(volume.namespace.block)) {
        if status == SUCCESS || bytes.iter().any(|&byte| byte != Reply::UNTOUCHED) {
            volume.check_read(number, bytes, sent.host, life)?;
            tally[Count::BlockRead] += 1;
            tally[Count::SharedRead] += u64::from(sent.is_shared());
        }
    }
    if matches!(sent.kind, Kind::Write { .. }) && status == SUCCESS {
        tally[Count::Write] += 1;
        tally[Count::FusedWrite] += u64::from(sent.is_fused);
        tally[Count::SharedWrite] += u64::from(sent.is_shared());
    }
    let blocks = sent.blocks.clone();
    match (&sent.kind, status) {
        (Kind::Write { .. }, _) if sent.is_shared() => {
            volume.end_shared_write(blocks, life, status != SUCCESS)
        }
        (&Kind::Write { durable }, SUCCESS) => volume.acknowledge(blocks, durable, tally),
        (Kind::Write { .. } | Kind::Deallocate, _) if is_fenced => {
            volume.rule_out(blocks);
            Ok(())
        }
        (Kind::Flush(covered), SUCCESS) => {
            tally[Count::Flush] += 1;
            volume.end_flush(covered, tally)
        }
        (Kind::Flush(_), CACHE_LOST) => {
            volume.report_lost_cache(sent.host, scene.now);
            Ok(())
        }
        (Kind::Compare { matches: None }, _) if was_served => {
            volume.end_shared_compare(blocks.start, life, status == SUCCESS)
        }
        (
            Kind::Compare {
                matches: Some(true),
            },
            COMPARE_FAILURE,
        )
        | (
            Kind::Compare {
                matches: Some(false),
            }
            | Kind::Doomed,
            SUCCESS,
        ) => {
            let how = format!("a compare in namespace {id} ended with {status:#x}");
            Err(Promise::NoLostWrite.broken(how))
        }
        _ => Ok(()),
    }
}

/// Each excuse allows its own statuses, and only to commands that were under way while it held.
fn is_excused(sent: &Sent, status: u16, volume: &Volume) -> bool {
    // A write that was under way when its cache was turned off ends with a flush of its own.
    let flushes = matches!(sent.kind, Kind::Flush(_)) || volume.uncached_at >= Some(sent.at);
    let is_half_done = |access| {
        matches!(
            sent.kind,
            Kind::Write { .. } | Kind::Deallocate | Kind::GivenUp
        ) && sent.blocks.clone().count() > 1
            && volume.reservation.may_deny(sent.host, access, sent.tick)
    };
    match (status, sent.kind.access()) {
        (CONFLICT, Some(access)) => volume.reservation.may_deny(sent.host, access, sent.tick),
        // A fence has stopped it between two pieces. A conflict would say that it changed nothing.
        (NAMESPACE_NOT_READY, Some(access)) if is_half_done(access) => true,
        (ABORT_REQUESTED, _) => sent.is_aborted || matches!(sent.kind, Kind::GivenUp),
        // `judge_pair` asks for the other half's reason.
        (FAILED_FUSED, _) => sent.is_fused,
        (CACHE_LOST, _) if flushes && volume.owes_report(sent.host, sent.at) => true,
        _ => volume.disk.as_ref().is_some_and(|disk| {
            let (drive, blocks) = (disk.drive.state(), [&sent.blocks, &sent.source]);
            drive.mishaps.allow(status, disk.id, blocks, sent.at)
        }),
    }
}

/// Judges the statuses of a fused Compare and its Write together.
pub fn judge_pair(compare: u16, write: u16) -> Checked {
    match (compare, write) {
        (SUCCESS, SUCCESS) => return Ok(()),
        (_, SUCCESS) | (SUCCESS | FAILED_FUSED, FAILED_FUSED) => {}
        _ => return Ok(()),
    }
    let how = format!("a Compare ended with {compare:#x}, and its Write with {write:#x}");
    Err(Promise::NoBrokenPair.broken(how))
}
