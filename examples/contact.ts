// Streams a contact from `rabbet serve`. docs/reference/typescript.md says how to install the package and Zod.
//     node contact.ts http://127.0.0.1:8000/v1     (Node 22.18 or newer; for an older one, compile it with tsc)
import { Rabbet } from "rabbet";
import { z } from "zod";

const Contact = z.object({ name: z.string(), age: z.int(), city: z.string() });

const rabbet = new Rabbet({ baseUrl: process.argv[2] });
const stream = rabbet.stream("Ada Moreau, 36, has just moved to Lyon.", { schema: Contact, maxRetries: 2 });
for await (const partial of stream.partials()) console.log(JSON.stringify(partial));

const { value: contact } = await stream.reply();
console.log(`${contact.name} is ${contact.age} and lives in ${contact.city}.`);
