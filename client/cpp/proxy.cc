#include "client/cpp/proxy.h"

#include <cstdlib>
#include <regex>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace shardplan {
namespace {

// Keep these alike with those in client/python/shardplan/_proxy.py.
constexpr char kTarget[] = R"((?:dns:(?://[^/]*)?|ipv[46]:)?/*(.*?)(?::\w+)?)";
constexpr char kLocalHost[] =
    R"((.*\.)?localhost\.?|0\.0\.0\.0|(\[::ffff:)?127(\.\d+){3}\]?|\[[0:]*1?\])";

std::string Host(const std::string& target) {
  // std::regex recurses for each character, and no host's name is this long.
  const std::string start = target.substr(0, 512);
  std::smatch parts;
  std::regex_match(start, parts, std::regex(kTarget));
  return parts.str(1);
}

// As gRPC does, takes the first that is set, even if it is empty.
const char* FirstSet(std::initializer_list<const char*> variables) {
  for (const char* variable : variables) {
    if (std::getenv(variable) != nullptr) return variable;
  }
  return *std::rbegin(variables);
}

absl::string_view ValueOf(const char* variable) {
  return absl::NullSafeStringView(std::getenv(variable));
}

}  // namespace

bool IsDirect(const std::string& target) {
  return absl::StartsWith(target, "unix:") ||
         absl::StartsWith(target, "unix-abstract:") ||
         absl::StrContains(target, ',') ||
         std::regex_match(Host(target),
                          std::regex(kLocalHost, std::regex::icase));
}

std::string ProxyAdvice(const std::string& target) {
  const char* chosen = FirstSet({"grpc_proxy", "https_proxy", "http_proxy"});
  if (!absl::StartsWith(ValueOf(chosen), "http://") || IsDirect(target)) {
    return "";
  }
  std::string host = Host(target);
  absl::StrReplaceAll({{"[", ""}, {"]", ""}}, &host);
  const char* exempting = FirstSet({"no_grpc_proxy", "no_proxy"});
  for (const absl::string_view exempt :
       absl::StrSplit(ValueOf(exempting), ',', absl::SkipEmpty())) {
    if (absl::EndsWithIgnoreCase(host, exempt)) return "";
  }
  return absl::StrCat("The proxy in $", chosen,
                      " carries this connection; to avoid it, add ", host,
                      " to $", exempting);
}

}  // namespace shardplan
