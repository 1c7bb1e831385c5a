// Finds what the assistant wrote in a template's text. Unless the template marks it, a reply is what follows the prompt
// that generation would have had, through the end of the turn.
#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/text/chat/template_style.hpp"

namespace quern::detail {

class ReplyFinder {
 public:
  struct Sequence {
    Rendering rendering{};
    std::vector<std::size_t> cuts{};
    std::vector<ByteRange> targets{};
  };

  /// The arguments must outlive it.
  ReplyFinder(const TemplateProgram& program, const TemplateStyle& style, const Conversation& conversation,
              const ChatContext& context)
      : style_(style), conversation_(conversation), input_(program, style.shape, conversation, context) {}

  TemplateInput& input() { return input_; }
  std::set<std::string>& remarks() { return remarks_; }

  /// It is cut where earlier prompts ended, so that it starts with their ids.
  Sequence prompt() {
    for (Index at = 0; at < size(); ++at) prompt_for(at);
    Rendering whole = input_.render(size(), true);
    written_parts_ = input_.parts();
    return {.rendering = whole, .cuts = cuts_in(whole.text)};
  }

  /// The whole conversation, with the targets that its {% generation %} blocks give.
  Sequence as_marked() {
    Sequence sequence{input_.render(size(), false)};
    const Rendering& whole = sequence.rendering;
    for (const ByteRange& range : whole.ranges_where([](const Rendering::Run& run) { return run.is_generated; })) {
      if (is_supervised(whole, range)) sequence.targets.push_back(range);
    }
    written_parts_ = input_.parts();
    for (Index at = 0; at < size(); ++at) prompt_for(at);
    sequence.cuts = cuts_in(whole.text);
    return sequence;
  }

  /// Replies share a sequence for as long as the template leaves the earlier ones as they were generated.
  std::vector<Sequence> as_generated() {
    std::vector<Sequence> all;
    for (Index at = 0; at < size(); ++at) {
      const std::optional<Rendering> before = prompt_for(at);
      if (!is_trained(at)) continue;
      const auto [text, start] = reply_after(before, at);
      if (all.empty() || all.back().rendering.text.size() > start || !text.text.starts_with(all.back().rendering.text))
        all.emplace_back();
      Sequence& sequence = all.back();
      sequence.rendering.append(text, sequence.rendering.text.size());
      sequence.targets.push_back({start, text.text.size()});
      sequence.cuts = cuts_in(text.text);
      for (const ByteRange& range : sequence.targets) sequence.cuts.push_back(range.start);
      std::ranges::sort(sequence.cuts);
    }
    const Rendering whole = last_turn_ ? std::move(*last_turn_) : input_.render(size(), false);
    if (all.empty()) all.emplace_back();
    if (Rendering& last = all.back().rendering; whole.text.starts_with(last.text)) {
      last.append(whole, last.text.size());
    } else if (all.size() == 1) {
      remarks_.emplace("trained as generation would see them, which is not the template's text for the whole");
    }
    if (all.size() > 1) remarks_.emplace("split at replies that the template rewrites once another turn follows");
    written_parts_ = input_.parts();
    return all;
  }

  /// The last of those sequences, in which the earlier replies are trained too, as the template has rewritten them.
  Sequence in_one_sequence() {
    std::vector<Sequence> all = as_generated();
    Sequence sequence = std::move(all.back());
    const Rendering& text = sequence.rendering;
    for (Index at = 0; all.size() > 1 && at < size(); ++at) {
      if (!is_trained(at) || extent_of(input_, text, at, at).start >= sequence.targets.back().start) continue;
      const std::size_t start = likely_start(text, at);
      const auto holds_it = [&](const ByteRange& range) { return range.end > start; };
      const auto place = std::ranges::find_if(sequence.targets, holds_it);
      if (place->start <= extent_of(input_, text, at, at).start) continue;
      const std::size_t end = std::min(end_of_turn(text, start, at), extent_of(input_, text, at + 1, size()).start);
      sequence.targets.insert(place, {start, std::min(end, place->start)});
    }
    return sequence;
  }

  /// How much of each part is in the sequences that were last asked for.
  const std::vector<TemplateInput::Part>& written_parts() const { return written_parts_; }

 private:
  using Field = TemplateInput::Field;

  static constexpr std::size_t nowhere = std::string::npos;

  /// A prompt and its reply, which ends the text.
  struct Reply {
    Rendering text;
    std::size_t start;
  };

  Index size() const { return std::ssize(conversation_); }
  bool is_reply(Index at) const { return conversation_[at].role == ChatRole::assistant; }
  bool is_trained(Index at) const { return is_reply(at) && conversation_[at].supervised; }

  [[noreturn]] static void refuse(Index at, const std::string& cause) {
    fail("the reply in message ", at + 1, " cannot be found for certain, since the chat template ", cause);
  }

  /// Nothing for another's message, and where the template refuses, as many do before the user has said anything.
  std::optional<Rendering> prompt_for(Index at) try {
    if (!is_reply(at)) return std::nullopt;
    Rendering text = input_.render(at, true);
    cuts_ = cuts_in(text.text);
    cuts_.push_back(text.text.size());
    last_prompt_ = text.text;
    return text;
  } catch (const InputError&) {
    return std::nullopt;
  }

  /// The ends of the prompts so far that this text starts with.
  std::vector<std::size_t> cuts_in(std::string_view text) const {
    return {cuts_.begin(), std::ranges::upper_bound(cuts_, common_prefix(last_prompt_, text))};
  }

  bool is_supervised(const Rendering& whole, ByteRange range) const {
    const auto is_context = [](const ChatMessage& turn) {
      return turn.role == ChatRole::assistant && !turn.supervised;
    };
    if (std::ranges::none_of(conversation_, is_context)) return true;
    std::set<bool> answers;
    Index before = -1;
    for (const Rendering::Run& run : whole.runs) {
      const Index at = input_.message_of(run);
      if (run.end <= range.start) before = std::max(before, at);
      if (run.start >= range.start && run.end <= range.end && at >= 0 && is_reply(at)) answers.insert(is_trained(at));
    }
    if (answers.size() > 1) refuse(before + 1, "marks it together with one that is not to be trained");
    // A block with none of a message's text is an empty reply, or else the end of the one before.
    const bool is_next = before + 1 < size() && is_reply(before + 1);
    return answers.empty() ? is_trained(std::max<Index>(is_next ? before + 1 : before, 0)) : *answers.begin();
  }

  /// For a reply that has no prompt of its own to go by.
  std::size_t likely_start(const Rendering& text, Index at) const {
    const std::size_t first = extent_of(input_, text, at, at).start;
    std::size_t floor = 0;
    for (const Rendering::Run& run : text.runs)
      floor = run.end <= first && input_.message_of(run) >= 0 ? run.end : floor;
    const std::size_t opening = std::string_view(text.text).substr(0, first).rfind(style_.before_reply);
    if (opening != nowhere && opening >= floor) return opening + style_.before_reply.size();
    if (first == nowhere) refuse(at, "writes nothing of it");
    return first;
  }

  const TurnEnd& turn_end(Index at) const {
    return conversation_[at].tool_calls.empty() ? style_.after_text : style_.after_calls;
  }

  std::size_t end_of_turn(const Rendering& text, std::size_t start, Index at) const {
    const std::size_t from = std::max(start, extent_of(input_, text, at, at).end);
    for (const std::string* mark : {&turn_end(at).mark, &style_.after_text.mark, &style_.after_calls.mark}) {
      if (const std::size_t found = text.text.find(*mark, from); found != nowhere && !mark->empty())
        return found + mark->size();
    }
    refuse(at, "writes nothing that ends its turn");
  }

  Reply reply_after(const std::optional<Rendering>& before, Index at) {
    Rendering turn = input_.render(at + 1, false);
    if (at + 1 == size()) last_turn_ = turn;
    turn.append(turn_end(at).missing);
    if (!before) return own_text(turn, likely_start(turn, at), at);
    if (turn.text.starts_with(before->text)) return joined(*before, turn, before->text.size(), at);

    // The template may have moved something, such as the system prompt, so only what follows the last message counts.
    const std::size_t anchor = extent_of(input_, turn, 0, at - 1).end;
    const std::string_view cue = cue_in(*before, at), rest = turn.from(anchor);
    if (rest.starts_with(cue)) return joined(*before, turn, anchor + cue.size(), at);
    // Or it writes this reply as generation would see it with thinking turned the other way.
    if (input_.leaves_thinking_open()) {
      const bool thinks = !thought_of(at).empty() && rest.find(thought_of(at)) != nowhere;
      const Rendering other = input_.render(at, true, thinks);
      if (rest.starts_with(cue_in(other, at))) {
        remarks_.insert(thinks ? "trained as with enable_thinking=true, since they have reasoning"
                               : "trained as with enable_thinking=false, since they have no reasoning");
        return joined(other, turn, anchor + cue_in(other, at).size(), at);
      }
    }
    const std::size_t shared = shared_with(cue, rest);
    return reply_after_longer_cue(*before, cue.substr(shared), turn, anchor + shared, at);
  }

  std::string_view thought_of(Index at) const {
    const ChatMessage& reply = conversation_[at];
    return reply.reasoning.empty() ? split_reasoning(reply.content).reasoning : strip(reply.reasoning);
  }

  std::string_view cue_in(const Rendering& before, Index at) const {
    return before.from(extent_of(input_, before, 0, at - 1).end);
  }

  /// Their common start, but not a part of a tag.
  static std::size_t shared_with(std::string_view cue, std::string_view rest) {
    const std::string_view shared = cue.substr(0, common_prefix(cue, rest));
    const std::size_t bracket = shared.find_last_of("<>");
    return bracket != nowhere && shared[bracket] == '<' ? bracket : shared.size();
  }

  /// The prompt ends with `extra`, which the template leaves out once the reply is there.
  Reply reply_after_longer_cue(const Rendering& before, std::string_view extra, const Rendering& turn,
                               std::size_t start, Index at) {
    const TagPair* open = reasoning_left_open(before.text);
    if (!strip(extra).empty() && find_reasoning_tag(extra) == nowhere) {
      refuse(at, message("ends its prompt with ", jinja::literal(extra.substr(0, 40)), " but writes ",
                         jinja::literal(turn.from(start).substr(0, 40)), " there before the reply"));
    }
    if (open == nullptr) return joined(before, turn, start, at);
    const Field field = conversation_[at].reasoning.empty() ? Field::content : Field::reasoning;
    const std::string_view thought = thought_of(at);
    if (thought.empty() || turn.from(start).find(thought) != nowhere) {
      remarks_.insert(message("written by the template without the ", open->open, " that its prompt ends with"));
      return own_text(turn, start, at);
    }
    Reply result{before, before.text.size()};
    result.text.append(thought, TemplateInput::untracked);
    result.text.append(message("\n", open->close, "\n\n"));
    input_.find(field, at)->written += thought.size();
    start = turn.text.size() - strip_left(turn.from(start)).size();
    if (turn.from(start).starts_with(open->close)) start += open->close.size();
    result.text.append(turn, start, end_of_turn(turn, start, at));
    return result;
  }

  Reply joined(const Rendering& before, const Rendering& turn, std::size_t start, Index at) const {
    Reply reply{before, before.text.size()};
    reply.text.append(turn, start, end_of_turn(turn, start, at));
    return reply;
  }

  Reply own_text(const Rendering& turn, std::size_t start, Index at) const {
    Reply reply{{}, start};
    reply.text.append(turn, 0, end_of_turn(turn, start, at));
    return reply;
  }

  const TemplateStyle& style_;
  const Conversation& conversation_;
  TemplateInput input_;
  std::vector<TemplateInput::Part> written_parts_;
  std::set<std::string> remarks_;
  std::string last_prompt_;
  std::vector<std::size_t> cuts_;       // in last_prompt_
  std::optional<Rendering> last_turn_;  // the whole conversation, if a reply ends it
};

}  // namespace quern::detail
