//! Shrinks a failing scenario, and describes it.

use std::fmt::Write;

use crate::{
    compare::{Comparison, compare_programs, list_visible_events},
    context::Program,
    excuses::Excuse,
    rules::Fault,
    run::run_program,
    scenario::{Call, Executor, Hop, LayerSettings, Middleware, Rollout, Rpc, Scenario},
};

/// Describes the scenario, its violations, and the events of each RPC in both programs.
pub fn describe_scenario(scenario: &Scenario) -> String {
    let Comparison { baseline, layered, violations, excused } = compare_programs(scenario);
    let mut text = format!("{scenario}baseline:\n{baseline}layered:\n{layered}");
    for (excuse, violation) in excused {
        writeln!(text, "excused as {excuse:?}: {violation:?}").unwrap();
    }
    for violation in violations {
        writeln!(text, "{violation:?}").unwrap();
        let id = violation.id;
        let [expected, actual] = match violation.fault {
            Fault::Differs(part) => {
                [&baseline, &layered].map(|trace| format!("{:?}", trace[id].find_part(part)))
            }
            Fault::DiffersInObserveMode => {
                let reference = run_program(scenario, Program::WithoutObservers);
                let events = [&reference, &layered].map(|trace| list_visible_events(&trace[id]));
                [(0, 1), (1, 0)].map(|(own, other)| {
                    let unmatched =
                        events[own].iter().filter(|event| !events[other].contains(event));
                    format!("{:?}", unmatched.collect::<Vec<_>>())
                })
            }
            _ => continue,
        };
        writeln!(text, "  expected: {expected}\n  actual: {actual}").unwrap();
    }
    text
}

/// Applies each simplification that preserves `fault` and its `excuse`, until none does.
pub fn shrink_scenario(mut scenario: Scenario, excuse: Option<Excuse>, fault: Fault) -> Scenario {
    let has_fault = |scenario: &Scenario| {
        let Comparison { violations, excused, .. } = compare_programs(scenario);
        let excused = excused.iter().map(|(excuse, violation)| (Some(*excuse), violation.fault));
        let mut found = violations.iter().map(|violation| (None, violation.fault)).chain(excused);
        found.any(|kind| kind == (excuse, fault))
    };
    let mut index = 0;
    let mut has_shrunk = false;
    loop {
        match list_simplifications(&scenario).into_iter().nth(index) {
            Some(simpler) if has_fault(&simpler) => (scenario, has_shrunk) = (simpler, true),
            Some(_) => index += 1,
            None if has_shrunk => (index, has_shrunk) = (0, false),
            None => return scenario,
        }
    }
}

const SCENARIO_CHANGES: [fn(&mut Scenario); 4] = [
    |scenario| {
        scenario.hops.truncate(1);
        scenario.calls.iter_mut().for_each(|call| call.outgoing = None);
    },
    |scenario| scenario.network.pause = 0..0,
    |scenario| scenario.network.connect_duration = 0,
    |scenario| scenario.network.latency = scenario.network.latency.min(1),
];
const HOP_CHANGES: [fn(&mut Hop); 5] = [
    |hop| hop.client.is_balanced = false,
    |hop| hop.client.channel_limit = None,
    |hop| hop.client.max_timeout = None,
    |hop| hop.server.connection_limit = None,
    |hop| hop.server.max_streams = None,
];
const SETTINGS_CHANGES: [fn(&mut LayerSettings); 5] = [
    |settings| settings.rollout = Rollout::Enforce,
    |settings| settings.default_timeout = None,
    |settings| settings.max_timeout = None,
    |settings| settings.reserve = 0,
    |settings| settings.grace = 0,
];
const CALL_CHANGES: [fn(&mut Call); 3] = [
    |call| call.budget = None,
    |call| call.keeps_client = false,
    |call| call.outgoing.iter_mut().for_each(|outgoing| outgoing.timeout = None),
];
const RPC_CHANGES: [fn(&mut Rpc); 8] = [
    |rpc| rpc.handler.is_shielded = false,
    |rpc| rpc.handler.rejects = false,
    |rpc| rpc.handler.executor = Executor::Inline,
    |rpc| rpc.handler.work_duration = 0,
    |rpc| rpc.request.size = rpc.request.size.min(1),
    |rpc| rpc.response.size = rpc.response.size.min(1),
    |rpc| (rpc.request.first_read_delay, rpc.request.read_interval) = (0, 0),
    |rpc| (rpc.response.first_read_delay, rpc.response.read_interval) = (0, 0),
];

fn list_simplifications(scenario: &Scenario) -> Vec<Scenario> {
    let mut simplifications = Vec::new();
    let mut add_change = |change: &dyn Fn(&mut Scenario)| {
        let mut changed = scenario.clone();
        change(&mut changed);
        simplifications.extend(Some(changed).filter(|changed| changed != scenario));
    };
    for index in 0..scenario.calls.len() {
        add_change(&|changed| _ = changed.calls.remove(index));
    }
    SCENARIO_CHANGES.iter().for_each(|change| add_change(change));
    for (index, Hop { client, server, .. }) in scenario.hops.iter().enumerate() {
        let is_removable = |layer: &&Middleware| **layer != Middleware::Deadline;
        for layer in client.layers.iter().filter(is_removable) {
            add_change(&|changed| changed.hops[index].client.layers.retain(|other| other != layer));
        }
        for layer in server.layers.iter().filter(is_removable) {
            add_change(&|changed| changed.hops[index].server.layers.retain(|other| other != layer));
        }
        for change in HOP_CHANGES {
            add_change(&|changed| change(&mut changed.hops[index]));
        }
        for change in SETTINGS_CHANGES {
            add_change(&|changed| change(&mut changed.hops[index].server.settings));
            add_change(&|changed| change(&mut changed.hops[index].server.second_settings));
        }
    }
    for change in CALL_CHANGES {
        add_change(&|changed| changed.calls.iter_mut().for_each(change));
    }
    for change in RPC_CHANGES {
        add_change(&|changed| changed.calls.iter_mut().for_each(|call| change(&mut call.rpc)));
        add_change(&|changed| {
            let outgoing_calls = changed.calls.iter_mut().flat_map(|call| &mut call.outgoing);
            outgoing_calls.for_each(|outgoing| change(&mut outgoing.rpc));
        });
    }
    simplifications
}
