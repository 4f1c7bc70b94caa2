// A streamed tool loop in the Vercel AI SDK, for each model expression among the arguments.
import { writeFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const lookUp = tool({
  description: "Look a topic up.",
  inputSchema: z.object({ topic: z.string() }),
  execute: async ({ topic }) => {
    writeFileSync("ran", "");
    return `All about ${topic}.`;
  },
});

for (const model of process.argv.slice(2)) {
  const result = streamText({
    model: eval(model),
    prompt: "Look up two things.",
    tools: { look_up: lookUp },
    stopWhen: stepCountIs(5),
  });
  for await (const part of result.fullStream) {
    if (part.type === "error") throw part.error;
  }
  console.log(await result.text);
}
