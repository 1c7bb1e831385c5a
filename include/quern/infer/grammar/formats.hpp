// The values of the keyword `format`, as patterns. Each matches only strings that its standard allows, and leaves out
// rare forms that validators disagree on, such as leap seconds and quoted mailboxes.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "quern/core/error.hpp"
#include "quern/core/index.hpp"

namespace quern::detail::grammar {

struct StringFormat {
  std::string pattern;  ///< for the whole string
  Index longest = 0;    ///< 0 for any length
};

inline std::string date_pattern() {
  const std::string nonzero_multiple_of_4 = "(0[48]|[2468][048]|[13579][26])";
  const std::string leap_year = "([0-9]{2}" + nonzero_multiple_of_4 + "|" + nonzero_multiple_of_4 + "00)";
  const std::string year = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])";
  const std::string day = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
  return "(" + year + "-" + day + "|" + leap_year + "-02-29)";
}

/// Eight groups, or at most seven around a double colon.
inline std::string ipv6_pattern() {
  const auto groups = [](int least, int most) {
    return message("[0-9a-fA-F]{1,4}(:[0-9a-fA-F]{1,4}){", least - 1, ",", most - 1, "}");
  };
  std::string pattern = groups(8, 8);
  for (int before = 0; before <= 7; ++before) {
    pattern += message("|", before > 0 ? groups(before, before) : "", "::");
    if (before < 7) pattern += message("(", groups(1, 7 - before), ")?");
  }
  return pattern;
}

inline std::string duration_pattern() {
  const std::string count = "[0-9]{1,6}";
  const auto units = [&](char large, char middle, char small) {
    const std::string from_middle = message(count, middle, "(", count, small, ")?");
    return message("(", count, large, "(", from_middle, ")?|", from_middle, "|", count, small, ")");
  };
  const std::string time = "T" + units('H', 'M', 'S');
  return "P(" + units('Y', 'M', 'D') + "(" + time + ")?|" + time + "|" + count + "W)";
}

inline const std::map<std::string, StringFormat, std::less<>>& string_formats() {
  static const auto formats = []() -> std::map<std::string, StringFormat, std::less<>> {
    const std::string clock = "([01][0-9]|2[0-3]):[0-5][0-9]";
    const std::string time = clock + ":[0-5][0-9](\\.[0-9]{1,9})?(Z|[+-]" + clock + ")";
    const std::string octet = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])", hex = "[0-9a-fA-F]";
    const std::string label = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*", domain = "(" + label + "\\.)+[A-Za-z]{2,}";
    const std::string host = "(" + label + "\\.)*[A-Za-z](-?[A-Za-z0-9])*", word = "[A-Za-z0-9_%+'-]+";
    const std::string in_path = "([A-Za-z0-9._~!$&'()*+,;=:@/-]|%" + hex + "{2})", in_query = "(" + in_path + "|\\?)*";
    const std::string uri = "[a-z][a-z0-9+.-]{0,15}://" + host + "(:[1-9][0-9]{0,3})?(/" + in_path + "*)?(\\?" +
                            in_query + ")?(#" + in_query + ")?";
    return {{"date", {date_pattern()}},
            {"time", {time}},
            {"date-time", {date_pattern() + "T" + time}},
            {"duration", {duration_pattern()}},
            {"email", {word + "(\\." + word + ")*@" + domain, 254}},
            {"hostname", {host, 63}},  // the limit of one label, so that no label needs a count of its own
            {"ipv4", {octet + "(\\." + octet + "){3}"}},
            {"ipv6", {ipv6_pattern()}},
            {"uri", {uri}},
            {"uuid", {hex + "{8}(-" + hex + "{4}){3}-" + hex + "{12}"}}};
  }();
  return formats;
}

}  // namespace quern::detail::grammar
