# Model-written. A sentence takes one phrase from each list, in order. Phrases are split at "|".
en:
  news:
    - On Monday|Last night|This morning|After a long debate|In early spring|Despite the protests
    - the mayor|the city council|the new government|a local company|the university|the port authority
    - announced|rejected|approved|postponed|criticised|defended
    - a plan for the old bridge.|the budget for schools.|a tax on water.|the railway to the coast.|the sale of the harbour.|new rules for housing.
  recipes:
    - First|Then|After ten minutes|Before serving|Meanwhile|Finally
    - chop|wash|fry|boil|mix|bake
    - the onions|the potatoes|two tomatoes|the fish|the rice|the green beans
    - with a little salt.|in a large pan.|with olive oil.|with care.|with garlic and pepper.|in a clay bowl.
es:
  news:
    - El lunes|Anoche|Esta mañana|Tras un largo debate|A principios de mayo|Pese a las protestas
    - la alcaldesa|el ayuntamiento|el nuevo gobierno|una empresa local|la universidad|la autoridad del puerto
    - anunció|rechazó|aprobó|aplazó|criticó|defendió
    - un plan para el puente viejo.|el presupuesto de las escuelas.|un impuesto sobre el agua.|el tren a la costa.|la venta del muelle.|nuevas normas de vivienda.
  recipes:
    - Primero|Luego|Pasados diez minutos|Antes de servir|Mientras tanto|Por último
    - pica|lava|fríe|cuece|mezcla|hornea
    - las cebollas|las patatas|dos tomates|el pescado|el arroz|las judías verdes
    - con un poco de sal.|en una sartén grande.|con aceite de oliva.|con cuidado.|con ajo y pimienta.|en una cazuela de barro.
de:
  news:
    - Am Montag hat|Gestern Abend hat|Heute früh hat|Nach langer Debatte hat|Anfang Mai hat|Trotz der Proteste hat
    - die Bürgermeisterin|der Stadtrat|die neue Regierung|eine örtliche Firma|die Universität|das Hafenamt
    - einen Plan für die alte Brücke|den Haushalt der Schulen|eine Steuer auf Wasser|die Bahn zur Küste|den Verkauf des Hafens|neue Regeln für Mieten
    - angekündigt.|abgelehnt.|gebilligt.|verschoben.|kritisiert.|verteidigt.
  recipes:
    - Zuerst|Dann|Nach zehn Minuten|Vor dem Servieren|Inzwischen|Zum Schluss
    - die Zwiebeln|die Kartoffeln|zwei Tomaten|den Fisch|den Reis|die grünen Bohnen
    - mit etwas Salz|in einer großen Pfanne|mit Olivenöl|vorsichtig|mit Knoblauch und Pfeffer|in einer Tonschale
    - hacken.|waschen.|braten.|kochen.|mischen.|backen.
ar:
  news:
    - يوم الاثنين|ليلة أمس|هذا الصباح|بعد نقاش طويل|في أوائل الربيع|رغم الاحتجاجات
    - أعلنت|رفضت|أقرت|أجلت|انتقدت|ناقشت
    - البلدية|الوزارة|الحكومة الجديدة|شركة محلية|الجامعة|هيئة الميناء
    - خطة للجسر القديم.|ميزانية المدارس.|ضريبة على الماء.|مشروع قطار الساحل.|بيع المرفأ.|قواعد جديدة للسكن.
  recipes:
    - أولا|ثم|بعد عشر دقائق|قبل التقديم|في الأثناء|أخيرا
    - قطّع|اغسل|اقلِ|اسلق|اخلط|اشوِ
    - البصل|البطاطس|حبتي طماطم|السمك|الأرز|الفاصوليا الخضراء
    - مع قليل من الملح.|في مقلاة كبيرة.|بزيت الزيتون.|بعناية.|مع الثوم والفلفل.|في وعاء من الفخار.
ja:
  news:
    - 月曜日、|昨夜、|今朝、|長い議論の末、|春の初めに、|抗議にもかかわらず、
    - 市長は|市議会は|新政府は|地元の企業は|大学は|港湾局は
    - 古い橋の計画を|学校の予算を|水道税を|海岸への鉄道を|港の売却を|住宅の新しい規則を
    - 発表した。|拒否した。|承認した。|延期した。|批判した。|擁護した。
  recipes:
    - まず、|次に、|十分たったら、|出す前に、|その間に、|最後に、
    - 玉ねぎを|じゃがいもを|トマト二つを|魚を|米を|さやいんげんを
    - 少しの塩と|大きな鍋で|オリーブ油で|丁寧に|にんにくと胡椒と|土鍋で
    - 刻みます。|洗います。|炒めます。|ゆでます。|混ぜます。|焼きます。
