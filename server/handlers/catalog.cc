#include <string>

#include "core/base/status_macros.h"
#include "server/codec/attrs.h"
#include "server/codec/wire.h"
#include "server/constants/limits.h"
#include "server/constants/version.h"
#include "server/handlers/handlers.h"
#include "shardplan/v1/catalog.pb.h"

namespace shardplan::server {
namespace {

using Catalog = v1::ListRulesResponse;

void Encode(const OperandSpecs& operands,
            google::protobuf::RepeatedPtrField<Catalog::Operand>& messages) {
  for (const OperandSpec& operand : operands) {
    Catalog::Operand& message = *messages.Add();
    message.set_name(operand.name);
    message.set_is_optional(operand.is_optional);
    message.set_is_list(operand.is_list);
  }
}

void Encode(const Rule& rule, Catalog::Rule& message) {
  message.set_op(rule.op);
  message.set_alias_of(rule.alias_of);
  Encode(rule.inputs, *message.mutable_inputs());
  Encode(rule.outputs, *message.mutable_outputs());
  if (rule.second_form != nullptr) {
    Encode(*rule.second_form, *message.mutable_second_form());
  }
  for (const AttrSpec& spec : rule.attrs) {
    Catalog::Attr& attr = *message.add_attrs();
    attr.set_name(std::string(spec.name));
    attr.set_type(std::string(AttrTypeName(spec.type)));
    attr.set_alias(std::string(spec.alias));
    if (spec.default_value.has_value()) {
      server::Encode(*spec.default_value, *attr.mutable_default_value());
    }
  }
}

}  // namespace

absl::StatusOr<Parts> HandleListRules(const Environment& environment,
                                      absl::string_view request,
                                      const Stop& /*stop*/,
                                      ReplyWriter& writer) {
  v1::ListRulesRequest empty;
  RETURN_IF_ERROR(Parse(request, empty));
  Catalog catalog;
  for (const Rule* rule : environment.rules.SortedByOp()) {
    Encode(*rule, *catalog.add_rules());
  }
  RETURN_IF_ERROR(writer.Append(catalog));
  return Parts();
}

absl::StatusOr<Parts> HandleGetServerInfo(const Environment& /*environment*/,
                                          absl::string_view request,
                                          const Stop& /*stop*/,
                                          ReplyWriter& writer) {
  v1::GetServerInfoRequest empty;
  RETURN_IF_ERROR(Parse(request, empty));
  v1::GetServerInfoResponse info;
  info.set_version(kVersion);
  using Limits = absl::Span<const Limit>;
  for (const Limits limits : {Limits(kCoreLimits), Limits(kServerLimits)}) {
    for (const Limit& limit : limits) {
      (*info.mutable_limits())[std::string(limit.name)] = limit.value;
    }
  }
  RETURN_IF_ERROR(writer.Append(info));
  return Parts();
}

}  // namespace shardplan::server
