# The edits that keep the deadline in src/bin/search/frontend.rs.

# A spawned handler, a fan-out and rayon.
s/tokio::spawn(plan)/tokio::spawn(tower_deadline::inherit(plan))/
s/shards.spawn(scan)/shards.spawn(tower_deadline::inherit(scan))/
s/rayon::spawn(rank)/rayon::spawn(tower_deadline::inherit_fn(rank))/

# The fill serves every caller, so it gets a budget of its own and not the first caller's.
s/tokio::spawn(fill)/tokio::spawn(tower_deadline::with_deadline(crate::FILL_BUDGET, fill))/

# The actor's message gets a field, which one line sets and one line reads.
s/^struct Audit {/&\n    scope: tower_deadline::CancelScope,/
s/Audit { reply }/Audit { reply, scope: tower_deadline::CancelScope::new() }/
s/let audit = \(.*\);/let audit = message.scope.enter(|| tower_deadline::inherit(\1));/
