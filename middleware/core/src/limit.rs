//! A deadline together with who set it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use crate::deadline::Deadline;

/// Who set a deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Origin {
    /// This server's caller, in a request header.
    Caller,
    /// This server's `default_timeout`.
    Default,
    /// This server's `max_timeout`.
    Max,
    /// Code in this process, such as a `timeout`, a `shield` or an outgoing call's own limit. An
    /// outgoing call also reports this when the server that it called had a limit of its own.
    Local,
}

impl Origin {
    /// The value of the `deadline.origin` attribute.
    #[must_use]
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Caller => "caller",
            Self::Default => "default",
            Self::Max => "max",
            Self::Local => "local",
        }
    }
}

/// A deadline, and what an error says about it when it passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    /// When it passes.
    pub deadline: Deadline,
    /// Who set it.
    pub origin: Origin,
    /// The name that it was given.
    pub label: Option<&'static str>,
}

impl Limit {
    /// Makes an unlabelled limit that code in this process set.
    #[must_use]
    #[inline]
    pub fn local(deadline: Deadline) -> Self {
        Self { deadline, origin: Origin::Local, label: None }
    }

    /// Returns the earlier of the two. `outer` wins a tie, as an equal inner limit narrows nothing.
    #[must_use]
    #[inline]
    pub fn earliest(outer: Option<Self>, inner: Option<Self>) -> Option<Self> {
        match (outer, inner) {
            (Some(outer), Some(inner)) if inner.deadline < outer.deadline => Some(inner),
            _ => outer.or(inner),
        }
    }
}

/// The limits of a scope: one that is fixed, and an earlier one that ends at the response head.
///
/// A server's default timeout is the second kind. Copies share one flag, so clearing a request's
/// head limit clears it from every scope that inherited it.
#[derive(Clone, Debug, Default)]
pub struct Limits {
    fixed: Option<Limit>,
    /// Always earlier than `fixed`.
    head: Option<Arc<HeadLimit>>,
}

#[derive(Debug)]
struct HeadLimit {
    limit: Limit,
    is_cleared: AtomicBool,
    /// The limit that this one was moved from, whose flag counts in place of its own.
    source: Option<Arc<HeadLimit>>,
}

impl HeadLimit {
    fn new(limit: Limit, source: Option<Arc<Self>>) -> Arc<Self> {
        Arc::new(Self { limit, is_cleared: AtomicBool::new(false), source })
    }

    #[inline]
    fn get_flag(&self) -> &AtomicBool {
        &self.source.as_deref().unwrap_or(self).is_cleared
    }
}

impl Limits {
    /// Combines the two kinds. `head` is ignored unless it is the earlier.
    #[must_use]
    #[inline]
    pub fn new(fixed: Option<Limit>, head: Option<Limit>) -> Self {
        let head = head.filter(|head| fixed.is_none_or(|fixed| head.deadline < fixed.deadline));
        Self { fixed, head: head.map(|limit| HeadLimit::new(limit, None)) }
    }

    /// The limit that is in force now.
    #[must_use]
    #[inline]
    pub fn current(&self) -> Option<&Limit> {
        self.head().or(self.fixed.as_ref())
    }

    /// The limit that was in force before the head limit was cleared.
    #[must_use]
    pub fn initial(&self) -> Option<&Limit> {
        self.head.as_deref().map(|head| &head.limit).or(self.fixed())
    }

    /// The limit that is never cleared.
    #[must_use]
    #[inline]
    pub fn fixed(&self) -> Option<&Limit> {
        self.fixed.as_ref()
    }

    /// The limit that ends at the response head, unless it has been cleared.
    #[must_use]
    #[inline]
    pub fn head(&self) -> Option<&Limit> {
        let head = self.head.as_deref()?;
        (!head.get_flag().load(Ordering::Acquire)).then_some(&head.limit)
    }

    /// Clears the head limit from these limits and from all that share it.
    #[inline]
    pub fn clear_head(&self) {
        if let Some(head) = &self.head {
            head.get_flag().store(true, Ordering::Release);
        }
    }

    /// Returns limits that pass `span` earlier than these, and that are cleared when these are.
    #[must_use]
    pub fn earlier_by(&self, span: Duration) -> Self {
        if span.is_zero() {
            return self.clone();
        }
        let shift = |limit: Limit| Limit { deadline: limit.deadline - span, ..limit };
        let head = self.head.as_ref().map(|head| {
            HeadLimit::new(shift(head.limit), Some(head.source.as_ref().unwrap_or(head).clone()))
        });
        Self { fixed: self.fixed.map(shift), head }
    }

    /// Returns the earlier of each kind. These limits win a tie.
    #[must_use]
    #[inline]
    pub fn narrowed_by(&self, inner: Self) -> Self {
        let fixed = Limit::earliest(self.fixed, inner.fixed);
        let outer = self.head().copied();
        let head = match Limit::earliest(outer, inner.head().copied()) {
            None => None,
            Some(head) if fixed.is_some_and(|fixed| fixed.deadline <= head.deadline) => None,
            head if head == outer => self.head.clone(),
            _ => inner.head,
        };
        Self { fixed, head }
    }

    /// Whether the limit that passes at `deadline` here is also in force for `parent`.
    pub(crate) fn shares(&self, parent: &Self, deadline: Deadline) -> bool {
        // A head limit that both have counts even if another thread is clearing it at this moment.
        let is_head_limit = |limits: &Self| {
            limits.head.as_ref().is_some_and(|head| head.limit.deadline == deadline)
        };
        parent.current().is_some_and(|limit| limit.deadline == deadline)
            || (is_head_limit(self) && is_head_limit(parent))
    }

    /// Each instant at which these limits may expire a scope, earliest first.
    #[inline]
    pub(crate) fn deadlines(&self) -> [Option<Deadline>; 2] {
        [self.head(), self.fixed()].map(|limit| limit.map(|limit| limit.deadline))
    }
}
