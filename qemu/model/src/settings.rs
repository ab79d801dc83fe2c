//! Choices that real adapters may make either way.

/// How every function of a fabric behaves. Change it with [`Fabric::configure`].
///
/// [`Fabric::configure`]: crate::Fabric::configure
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// Functions are in RoCEv2 mode, and not in iWARP mode. Set it before a driver starts.
    pub roce: bool,
    /// Work requests wait for [`Fabric::step`](crate::Fabric::step), and do not run inside the
    /// doorbell write. Off by default.
    pub defer_work_requests: bool,
    /// The same for commands. A blocking wait in the driver then times out. Off by default.
    pub defer_commands: bool,
    /// What becomes of work that is posted to a stopped QP.
    pub late_posts: LatePosts,
    /// A send that finds no receive is a violation and stops the QP. By default it waits.
    pub missing_receive_is_fatal: bool,
    /// It is the requester's violation when another function refuses its key, for tests whose
    /// peers hand out only good ones. By default the request just fails, and is counted.
    pub remote_fault_is_violation: bool,
    /// It is a violation to have more work posted than its CQ could take in a flush. Off by
    /// default, since Linux lets a program size a CQ for its signalled work alone.
    pub cq_must_hold_a_flush: bool,
    /// It is a violation to start a function while its MSI-X is off. On by default.
    pub needs_msix: bool,
    /// It is a violation to announce several receives with one doorbell. Off by default.
    pub doorbell_for_each_receive: bool,
    /// The status stops saying "init done" once it has been read. Off by default.
    pub forgets_init_done: bool,
    /// Violations and refused keys are not printed. Off by default.
    pub quiet: bool,
    /// Offer compare-and-swap and fetch-and-add. On by default.
    pub atomics: bool,
    /// Offer MTTs of two and three levels, and regions of 4 GiB or more. On by default.
    pub multi_level_mtt: bool,
    /// Offer private doorbell pages. On by default.
    pub extended_doorbells: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            roce: false,
            defer_work_requests: false,
            defer_commands: false,
            late_posts: LatePosts::default(),
            missing_receive_is_fatal: false,
            remote_fault_is_violation: false,
            cq_must_hold_a_flush: false,
            needs_msix: true,
            doorbell_for_each_receive: false,
            forgets_init_done: false,
            quiet: false,
            atomics: true,
            multi_level_mtt: true,
            extended_doorbells: true,
        }
    }
}

/// When work that is posted to a stopped QP gets its flush completions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LatePosts {
    /// At its doorbell.
    Flushed,
    /// Only at a REFLUSH command, or at a further change of state.
    NeedReflush,
    /// `Flushed` for a QP with extended doorbells, else `NeedReflush`. Linux sends REFLUSH for its
    /// kernel's QPs alone, and those are the ones without extended doorbells.
    #[default]
    NeedReflushUnlessExtended,
}
