// What every page of a report has in common. None needs another file, a network or a script.
#pragma once

#include <string>
#include <string_view>

#include "quern/core/error.hpp"
#include "quern/io/terminal.hpp"

namespace quern::detail::report {

/// Any bytes, as the text of an element or an attribute.
inline std::string escaped(std::string_view text) {
  std::string html;
  for (const char byte : printable(text)) {
    const bool is_markup = std::string_view("<>&\"'").find(byte) != std::string_view::npos;
    html += is_markup ? message("&#", int{byte}, ';') : std::string(1, byte);
  }
  return html;
}

inline constexpr std::string_view style = R"(
:root{color-scheme:light dark;--page:#f6f6f3;--card:#fff;--ink:#1d2127;--faint:#646b76;--rule:#e3e4e6;
--line:#2563c9;--points:#c25a00;--bad:#c62838;--third:#17854f;--fourth:#8a43c4;--fifth:#0b8294;--sixth:#8a6d00}
@media(prefers-color-scheme:dark){:root{--page:#14171b;--card:#1d2127;--ink:#e6e8eb;--faint:#9aa2ad;--rule:#333942;
--line:#6ea8fe;--points:#f5a04a;--bad:#ff7480;--third:#52cf8f;--fourth:#c695f2;--fifth:#4fd0e2;--sixth:#dcc24c}}
body{max-width:1000px;margin:32px auto;padding:0 16px;background:var(--page);color:var(--ink);
font:15px/1.5 system-ui,sans-serif;overflow-wrap:anywhere}
h1{margin:0;font-size:26px}h2{margin:28px 0 10px;font-size:18px}p{margin:4px 0 16px}
p,dt,th,figcaption span,small{color:var(--faint)}.bad{color:var(--bad);white-space:pre-wrap}
dl,main{display:grid;gap:12px;margin:0 0 12px}
dl{grid-template-columns:repeat(auto-fit,minmax(140px,1fr))}dt,small{font-size:13px}
dd{margin:0;font-size:21px;font-weight:600}dd small{display:block;font-weight:400}
main{grid-template-columns:repeat(auto-fit,minmax(min(100%,400px),1fr))}.wide{grid-column:1/-1}
dl div,figure,table{margin:0;padding:12px 16px;background:var(--card);border:1px solid var(--rule);border-radius:8px}
figcaption{display:flex;flex-wrap:wrap;gap:0 10px;align-items:baseline;margin-bottom:6px}
figcaption span{flex:auto;font-size:13px}figcaption i{font-size:13px;font-style:normal}
figcaption i::before{content:"\25CF\A0"}.line{color:var(--line)}.points{color:var(--points)}
.third{color:var(--third)}.fourth{color:var(--fourth)}.fifth{color:var(--fifth)}.sixth{color:var(--sixth)}
.seventh{color:var(--bad)}.eighth{color:var(--ink)}.dashed polyline{stroke-dasharray:5 4}
.command{user-select:all}.runs{overflow-x:auto}.runs th{width:auto}.runs tr>*{min-width:7em}
svg{display:block;width:100%}text{fill:var(--faint);font-size:12px;text-anchor:middle}text.y{text-anchor:end}
.grid{stroke:var(--rule)}.fault{stroke:var(--bad);stroke-width:2}circle,polygon{fill:currentColor}
polygon{opacity:.22;stroke:currentColor}
polyline{fill:none;stroke:currentColor;stroke-width:1.5;stroke-linejoin:round}
pre{margin:0;max-height:24em;overflow:auto;white-space:pre-wrap;font:13px/1.5 ui-monospace,monospace}
pre span{color:var(--faint)}section figure{margin-bottom:12px}
table{width:100%;border-spacing:0}th{width:40%;text-align:left;font-weight:400}
th,td{padding:4px 8px 4px 0;vertical-align:top}tr+tr>*{border-top:1px solid var(--rule)}
)";

inline std::string document(std::string_view title, const std::string& body) {
  return message(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>)",
                 escaped(title), " - quern</title>\n<style>", style, "</style></head><body>\n", body,
                 "</body></html>\n");
}

/// A click selects all of the command.
inline std::string command_figure(std::string_view caption, std::string_view command) {
  return message("<figure><figcaption>", caption, "</figcaption><pre class=\"command\">", escaped(command),
                 "</pre></figure>\n");
}

/// Without its article, or the dashes of a flag: a value such as "off" is for reading, and no flag would take it.
inline std::string setting_label(const std::string& name) {
  return name.substr(name.starts_with("the ") ? 4 : name.starts_with("--") ? 2 : 0);
}

}  // namespace quern::detail::report
