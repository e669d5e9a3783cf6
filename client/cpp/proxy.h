// gRPC sends every connection through the environment's HTTP proxy, even one to
// this machine.
#ifndef SHARDPLAN_CLIENT_CPP_PROXY_H_
#define SHARDPLAN_CLIENT_CPP_PROXY_H_

#include <string>

namespace shardplan {

// Whether no proxy could reach `target`: this machine, or a list of addresses.
bool IsDirect(const std::string& target);

// What to check if a proxy carries connections to `target`, and else nothing.
// It leaves out the proxy's address, which may hold a password.
std::string ProxyAdvice(const std::string& target);

}  // namespace shardplan

#endif  // SHARDPLAN_CLIENT_CPP_PROXY_H_
