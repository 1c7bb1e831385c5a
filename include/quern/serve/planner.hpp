// Turns a request into work for one model: the prompts' ids, where texts stop, and what constrains them.
#pragma once

#include <algorithm>
#include <map>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "quern/serve/catalog.hpp"
#include "quern/serve/constraints.hpp"
#include "quern/serve/job.hpp"
#include "quern/text/tokenizer/encode_start.hpp"

namespace quern::detail::serve {

inline std::uint64_t unpredictable_bits() {
  std::random_device device;
  return std::uniform_int_distribution<std::uint64_t>()(device);
}

struct Plan {
  Order order{};
  // What a ReplyStream needs, for a chat.
  std::string tools{};
  const TagPair* open_reasoning = nullptr;
  bool calls_are_bare_json = false;
};

/// Any number of threads may use it.
class Planner {
 public:
  /// `model` must outlive it, and has this place in its catalog.
  Planner(const ServedModel& model, Index place)
      : model_(model), place_(place), style_(model.format), constraints_(tokenizer(), all_stop_ids(), style_) {}

  const ServedModel& model() const { return model_; }

  Plan plan(const ApiRequest& request) {
    Plan plan{.order = {.model = place_, .n = request.n, .options = request.options, .streams = request.streams}};
    GenerateOptions& options = plan.order.options;
    options.max_tokens = std::min(request.max_tokens.value_or(request.is_chat ? model_.context : 16), model_.context);
    options.stop_at_context = true;
    options.seed = request.seed ? static_cast<std::uint64_t>(*request.seed) : unpredictable_bits();
    request.is_chat ? plan_chat(request, plan) : plan_completion(request, plan.order);
    if (options.on_logits && options.ignore_eos)
      throw ApiError(400, "ignore_eos cannot go with a schema or a forced call", {}, "ignore_eos");
    if (options.on_logits) options.stop_ids = all_stop_ids();
    return plan;
  }

 private:
  const Tokenizer& tokenizer() const { return model_.format.tokenizer(); }

  std::vector<TokenId> all_stop_ids() const {
    std::vector<TokenId> ids = model_.format.stop_ids();
    for (const TokenId id : model_.stop_ids) {
      if (std::ranges::count(ids, id) == 0) ids.push_back(id);
    }
    return ids;
  }

  void add_prompt(std::vector<TokenId> ids, const char* param, Order& order) const {
    if (std::ssize(ids) >= model_.context) {
      throw ApiError(400,
                     message("the prompt has ", ids.size(), " tokens, which leaves no room in this model's context of ",
                             model_.context),
                     "context_length_exceeded", param);
    }
    order.prompts.push_back(std::move(ids));
  }

  void plan_completion(const ApiRequest& request, Order& order) {
    for (const Prompt& prompt : request.prompts) {
      for (const TokenId id : prompt.ids) {
        if (!tokenizer().contains(id)) throw ApiError(400, message("no token has the id ", id), {}, "prompt");
      }
      add_prompt(prompt.ids.empty() ? encode_start(tokenizer(), prompt.text, false) : prompt.ids, "prompt", order);
    }
    // An adapter may have learnt to end on another token than its base does.
    if (!order.options.ignore_eos && tokenizer().end_of_text()) order.options.stop_ids = {*tokenizer().end_of_text()};
    if (!request.schema.empty()) order.options.on_logits = constraints_.for_completion(request.schema);
  }

  void plan_chat(const ApiRequest& request, Plan& plan) {
    const ChatFormat& format = model_.format;
    GenerateOptions& options = plan.order.options;
    const std::vector<Tool> tools = callable_tools(request);
    for (const Tool& tool : tools) plan.tools.append(plan.tools.empty() ? "[" : ", ").append(tool.definition);
    if (!tools.empty()) plan.tools += ']';
    const ChatContext context{plan.tools, variables_of(request)};
    add_prompt(blaming("messages", [&] { return prompt_of(request.messages, context); }), "messages", plan.order);

    const std::span<const TokenId> prompt = plan.order.prompts[0];
    const std::string cue = tokenizer().decode(prompt.last(std::min<std::size_t>(prompt.size(), 32)));
    plan.open_reasoning = reasoning_left_open(cue);
    plan.calls_are_bare_json = style_.calls_are_bare_json;
    options.on_logits = constraints_.for_chat(request, tools, cue);
    if (request.tool_choice.forbids && constraints_.call_opening())
      options.logit_bias[*constraints_.call_opening()] = no_logit;
    if (options.ignore_eos) return;
    options.stop_ids = format.stop_ids();
    options.stop_strings.insert(options.stop_strings.end(), format.stop_strings().begin(), format.stop_strings().end());
  }

  std::vector<Tool> callable_tools(const ApiRequest& request) const {
    if (!request.tools.empty() && !style_.why_no_tools.empty()) throw ApiError(400, style_.why_no_tools, {}, "tools");
    const ToolChoice& choice = request.tool_choice;
    std::vector<Tool> tools;
    for (const Tool& tool : request.tools) {
      if (!choice.forbids && (choice.names.empty() || std::ranges::count(choice.names, tool.name) > 0))
        tools.push_back(tool);
    }
    return tools;
  }

  std::vector<TokenId> prompt_of(const Conversation& messages, const ChatContext& context) const {
    std::vector<TokenId> ids = model_.format.prompt(messages, context);
    // A tool's name only repeats that of the call, so it may be left out.
    Conversation nameless;
    for (std::size_t at = 0; at < messages.size(); ++at) {
      if (messages[at].name.empty() || messages[at].role == ChatRole::tool) continue;
      if (nameless.empty()) nameless = messages;
      nameless[at].name.clear();
    }
    require(nameless.empty() || model_.format.prompt(nameless, context) != ids,
            "this model's chat template has no place for a message's name");
    return ids;
  }

  std::string variables_of(const ApiRequest& request) const {
    const ChatFormat& format = model_.format;
    std::map<std::string, std::string> variables = request.variables;
    const std::string& effort = request.reasoning_effort;
    const auto set = [&](const char* name, const std::string& value) {
      if (variables.emplace(name, value).first->second != value)
        throw ApiError(400, "reasoning_effort contradicts chat_template_kwargs", {}, "reasoning_effort");
    };
    if (effort == "none" && format.has_variable("enable_thinking")) {
      set("enable_thinking", "false");
    } else if (!effort.empty() && format.has_variable("reasoning_effort")) {
      set("reasoning_effort", print_json(effort));
    } else if (!effort.empty() && (effort != "none" || style_.reasoning != nullptr)) {
      throw ApiError(400, "this model's chat template has no such setting of reasoning_effort", {}, "reasoning_effort");
    }
    std::string json;
    for (const auto& [name, value] : variables) {
      if (!format.has_variable(name)) {
        throw ApiError(400, message("this model's chat template has no variable \"", name.substr(0, 40), '"'), {},
                       "chat_template_kwargs");
      }
      json.append(json.empty() ? "{" : ", ").append(print_json(name)).append(": ").append(value);
    }
    return json.empty() ? json : json + "}";
  }

  const ServedModel& model_;
  Index place_;
  ReplyStyle style_;
  Constraints constraints_;
};

}  // namespace quern::detail::serve
