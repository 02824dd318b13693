//! The web UI's files, compiled into the binary. A file in `ui/` is served only if it is listed here.

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const JS: &str = "text/javascript; charset=utf-8";
const SVG: &str = "image/svg+xml";

/// The URL path, content type and content of each file.
pub(super) const ASSETS: &[(&str, &str, &str)] = &[
    ("/", HTML, include_str!("../../ui/index.html")),
    ("/icon.svg", SVG, include_str!("../../ui/icon.svg")),
    ("/base.css", CSS, include_str!("../../ui/base.css")),
    ("/lists.css", CSS, include_str!("../../ui/lists.css")),
    ("/query.css", CSS, include_str!("../../ui/query.css")),
    ("/stage.css", CSS, include_str!("../../ui/stage.css")),
    ("/timeline.css", CSS, include_str!("../../ui/timeline.css")),
    ("/tree.css", CSS, include_str!("../../ui/tree.css")),
    ("/widgets.css", CSS, include_str!("../../ui/widgets.css")),
    ("/api.js", JS, include_str!("../../ui/api.js")),
    ("/charts.js", JS, include_str!("../../ui/charts.js")),
    ("/dom.js", JS, include_str!("../../ui/dom.js")),
    ("/exchanges.js", JS, include_str!("../../ui/exchanges.js")),
    ("/fitting.js", JS, include_str!("../../ui/fitting.js")),
    ("/format.js", JS, include_str!("../../ui/format.js")),
    ("/fragments.js", JS, include_str!("../../ui/fragments.js")),
    ("/heat.js", JS, include_str!("../../ui/heat.js")),
    ("/layout.js", JS, include_str!("../../ui/layout.js")),
    ("/main.js", JS, include_str!("../../ui/main.js")),
    ("/partitions.js", JS, include_str!("../../ui/partitions.js")),
    ("/queries.js", JS, include_str!("../../ui/queries.js")),
    ("/query.js", JS, include_str!("../../ui/query.js")),
    ("/sql.js", JS, include_str!("../../ui/sql.js")),
    ("/stage.js", JS, include_str!("../../ui/stage.js")),
    ("/stages.js", JS, include_str!("../../ui/stages.js")),
    ("/theme.js", JS, include_str!("../../ui/theme.js")),
    ("/timeline.js", JS, include_str!("../../ui/timeline.js")),
    ("/tree.js", JS, include_str!("../../ui/tree.js")),
    ("/verdict.js", JS, include_str!("../../ui/verdict.js")),
    ("/viewport.js", JS, include_str!("../../ui/viewport.js")),
    ("/widgets.js", JS, include_str!("../../ui/widgets.js")),
    ("/workers.js", JS, include_str!("../../ui/workers.js")),
];
