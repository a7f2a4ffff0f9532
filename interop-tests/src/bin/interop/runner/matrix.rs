//! Every scenario on every route that has the layers on at least one end.

use std::net::SocketAddr;

use futures_util::{StreamExt, future::join_all, stream};

use super::{
    fleet::Fleet,
    kind::Kind,
    nginx::Nginx,
    process::Peer,
    report::{Report, print_table},
    scenario::{Catalogue, Scenario},
    trial::Trial,
};
use crate::Result;

struct Route<'a> {
    heading: String,
    client: &'a Peer,
    server: Kind,
    target: SocketAddr,
}

/// The rows of the tables, and how to play them.
pub struct Selection<'a> {
    catalogue: &'a Catalogue,
    scenarios: Vec<&'a Scenario>,
    routes_at_once: usize,
}

impl<'a> Selection<'a> {
    /// Selects those of `scenarios` whose name contains `filter`.
    pub fn new(
        catalogue: &'a Catalogue,
        scenarios: &'a [Scenario],
        filter: &str,
        routes_at_once: usize,
    ) -> Result<Self> {
        let scenarios: Vec<_> = scenarios.iter().filter(|it| it.name.contains(filter)).collect();
        ensure!(!scenarios.is_empty(), "no scenario of this suite has {filter:?} in its name");
        Ok(Self { catalogue, scenarios, routes_at_once })
    }
}

pub async fn run(fleet: &Fleet, selection: &Selection<'_>, report: &mut Report) -> Result {
    let (server, _collector) = fleet.start_observed_server().await?;
    let address = server.address()?;
    let nginx = Nginx::start(&fleet.built, address).await?;
    let route = |heading: Kind, client, server, target| Route {
        heading: heading.to_string(),
        client: fleet.peer(client),
        server,
        target,
    };

    let inbound = Kind::CLIENTS.map(|client| route(client, client, Kind::Layers, address));
    run_table("Each client calls the server layer", &inbound, selection, report).await?;

    let mut outbound = Vec::new();
    for server in Kind::OTHER_SERVERS {
        outbound.push(route(server, Kind::Layers, server, fleet.peer(server).address()?));
    }
    run_table("The client layer calls each server", &outbound, selection, report).await?;

    let proxied = [Kind::Layers, Kind::Go, Kind::Web].map(|client| {
        let target = if client.is_grpc_web() { nginx.http } else { nginx.grpc };
        route(client, client, Kind::Layers, target)
    });
    run_table("Through nginx to the server layer", &proxied, selection, report).await?;

    println!();
    for (note, deviation) in (1..).zip(&selection.catalogue.deviations) {
        println!("({note}) {}", deviation.why);
    }
    drop(nginx);
    server.stop().await
}

async fn run_table(
    title: &str,
    routes: &[Route<'_>],
    selection: &Selection<'_>,
    report: &mut Report,
) -> Result {
    let Selection { catalogue, ref scenarios, routes_at_once } = *selection;
    let mut rows: Vec<_> = scenarios.iter().map(|scenario| vec![scenario.name.clone()]).collect();
    let columns = stream::iter(routes).map(async |route| -> Result<_> {
        route.client.warm_up(route.target).await?;
        // All at once, so that calls that fail share their connection with calls that must not.
        Ok((
            route,
            join_all(scenarios.iter().map(|scenario| route.play(scenario, catalogue))).await,
        ))
    });
    let mut columns = columns.buffered(routes_at_once);
    while let Some((route, results)) = columns.next().await.transpose()? {
        for ((scenario, result), row) in scenarios.iter().zip(results).zip(&mut rows) {
            let Some(result) = result else {
                row.push("-".to_owned());
                continue;
            };
            let verdict =
                report.record(format!("{title}: {}: {}", route.heading, scenario.name), result);
            let deviations = catalogue.deviations(scenario, route.client.kind, route.server);
            row.push(
                deviations.fold(verdict.to_owned(), |cell, (note, _)| format!("{cell} ({note})")),
            );
        }
    }
    let headings = routes.iter().map(|route| route.heading.as_str());
    print_table(title, ["scenario"].into_iter().chain(headings), rows);
    Ok(())
}

impl Route<'_> {
    /// Gives nothing for a scenario that cannot exist on this route.
    async fn play(&self, scenario: &Scenario, catalogue: &Catalogue) -> Option<Result> {
        let Self { client, server, target, .. } = *self;
        if !client.kind.can_call(&scenario.call)
            || !server.can_serve(&scenario.call)
            || scenario.capped && server != Kind::Layers
        {
            return None;
        }
        let deviations = catalogue.deviations(scenario, client.kind, server);
        let allowances = deviations.map(|(_, deviation)| deviation.allows).collect();
        Some(Trial { scenario, client, server, target, allowances }.run().await)
    }
}
