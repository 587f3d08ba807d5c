async def confirm(context, tracking):
    printed = await context.call("label", tracking=tracking)
    messages = [{"role": "user", "content": printed}]
    reply = await context.openai().chat.completions.create(model=context.model, messages=messages)
    return await context.ask("clerk", reply.choices[0].message.content)
